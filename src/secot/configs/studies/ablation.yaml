# The SES paper's Table 5 and Figure 10. It files "without backtrack" under "without search" but
# defines it as the search alone, and we follow the definition.
title: Which parts of SE-CoT matter?
tasks:
  gridworld:
    tests:
      corners: {}
      anywhere: {task_options: {family: anywhere}}
      loops: {task_options: {family: loops}}
seeds: [0, 1, 2, 3, 4]
sft: {config: configs/sft/llama-3-8b.yaml}
methods:
  backward unmarked: {data: {direction: backward}}
  backward marked: {data: {direction: backward, marked: true}}
  backward no backtrack: {data: {direction: backward, backtrack: false}}
  backward neither: {data: {direction: backward, trace: cot}}
  forward unmarked: {data: {direction: forward}}
  forward marked: {data: {direction: forward, marked: true}}
  forward no backtrack: {data: {direction: forward, backtrack: false}}
  forward neither: {data: {direction: forward, trace: cot}}
cluster:
  gpus: 8
  cpus: 32
  memory: 250G
  time: "12:00:00"
  accelerate: configs/accelerate/fsdp2.yaml
  data: {cpus: 16, memory: 32G}
  eval: {cpus: 8, memory: 64G}
  report: {cpus: 1, memory: 16G}

scales:
  small:
    seeds: [0]
    tasks:
      gridworld:
        task_options: {prompt: compact, train_size: 5, test_size: 8, extent: 8}
    data: {sizes: {train: 8000, validation: 100, test: 0, 8x8: 0}}
    eval: {sizes: {test: 200, 8x8: 20}, max_new_tokens: 800}
    cluster: null
    jobs: 2
    sft: {config: configs/sft/tiny.yaml, max_steps: 1000, per_device_train_batch_size: 8}
