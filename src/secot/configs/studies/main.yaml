# The SES paper's Figure 2, with the breakdowns of its Figure 3b, Figures 7 to 9 and Table 6.
title: Does SE-CoT extrapolate?
tasks:
  gridworld:
    tests:
      corners: {}
      anywhere: {task_options: {family: anywhere}}
      loops: {task_options: {family: loops}}
sft: {config: configs/sft/llama-3-8b.yaml}
grpo: {config: configs/grpo/llama-3-8b.yaml}
methods:
  direct: {data: {trace: direct}}
  cot: {data: {trace: cot}}
  se-cot: {data: {trace: se-cot}}
  grpo: {from: base, grpo: {no_signal_steps: 0}}
  tot: {from: cot, eval: {method: tot}}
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
  40gb:
    grpo: {config: configs/grpo/llama-3-8b-40gb.yaml}
    cluster: {gpu_gib: 40}
  small:
    tasks:
      gridworld:
        task_options: {prompt: compact, train_size: 5, test_size: 8, extent: 8}
    data: {sizes: {train: 8000, validation: 100, test: 0, 8x8: 0}}
    eval: {sizes: {test: 200, 8x8: 20}, max_new_tokens: 800}
    cluster: null
    jobs: 2
    sft: {config: configs/sft/tiny.yaml, max_steps: 1000, per_device_train_batch_size: 8}
    grpo: {config: configs/grpo/tiny.yaml, max_steps: 100, count: 800}
    methods:
      grpo: {from: cot}  # A tiny model has no pre-training to start from.
      tot: {eval: {tot: {max_depth: 20, step_tokens: 8}}}
