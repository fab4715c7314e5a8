# The SES paper's Figure 3a: test success during one epoch of 3,125 steps.
title: How fast is search learned?
tasks:
  gridworld:
    tests:
      corners: {}
      anywhere: {task_options: {family: anywhere}}
      loops: {task_options: {family: loops}}
sft: {config: configs/sft/llama-3-8b.yaml, candidates: 25, keep_candidates: true}
eval: {sizes: {test: 1000}}
methods:
  direct: {data: {trace: direct}, at_steps: &steps [125, 250, 500, 625, 1250, 1875, 2500, 3125]}
  cot: {data: {trace: cot}, at_steps: *steps}
  se-cot: {data: {trace: se-cot}, at_steps: *steps}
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
    tasks:
      gridworld:
        task_options: {prompt: compact, train_size: 5, test_size: 8, extent: 8}
    data: {sizes: {train: 8000, validation: 100, test: 0, 8x8: 0}}
    eval: {sizes: {test: 200, 8x8: 20}, max_new_tokens: 800}
    cluster: null
    jobs: 2
    sft: {config: configs/sft/tiny.yaml, max_steps: 1000, per_device_train_batch_size: 8, candidates: 4}
    methods:
      direct: {at_steps: &few [250, 500, 750, 1000]}
      cot: {at_steps: *few}
      se-cot: {at_steps: *few}
