# The SES paper's Figure 4a. Every size is trained with the 7B recipe.
title: Does SE-CoT need a large model?
tasks:
  gridworld:
    tests:
      corners: {}
      anywhere: {task_options: {family: anywhere}}
      loops: {task_options: {family: loops}}
models:
  0.5B: {path: Qwen/Qwen2.5-0.5B}
  1.5B: {path: Qwen/Qwen2.5-1.5B}
  3B: {path: Qwen/Qwen2.5-3B}
  7B: {path: Qwen/Qwen2.5-7B}
sft: {config: configs/sft/qwen2.5-7b.yaml}
methods:
  direct: {data: {trace: direct}}
  cot: {data: {trace: cot}}
  se-cot: {data: {trace: se-cot}}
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
    models:
      0.5B: null
      1.5B: null
      3B: null
      7B: null
      1 layer: {sft: {tiny: {num_hidden_layers: 1}}}
      2 layers: {}
    tasks:
      gridworld:
        task_options: {prompt: compact, train_size: 5, test_size: 8, extent: 8}
    data: {sizes: {train: 8000, validation: 100, test: 0, 8x8: 0}}
    eval: {sizes: {test: 200, 8x8: 20}, max_new_tokens: 800}
    cluster: null
    jobs: 2
    sft: {config: configs/sft/tiny.yaml, max_steps: 1000, per_device_train_batch_size: 8}
