# The start knows the authors' worlds and a few mazes. Turned upside down, a 5x5 world is as hard
# for a solver, but out of the start's reach. All methods train on the same mix of the two
# kinds, with equal numbers of rollouts, and evaluation is unguided.
title: Does guidance help where no rollout succeeds?
seeds: [7]
tasks:
  gridworld:
    task_options: {prompt: compact, extent: 6, train_size: 5, test_size: 5}
    tests:
      turned: {task_options: {turned: 1}}
      corners: {task_options: {turned: 0}}
      anywhere: {task_options: {turned: 0, family: anywhere}}
      loops: {task_options: {turned: 0, family: loops}}
data:
  trace: cot
  task_options: {mazes: 0.1}
  sizes: {train: 14400, validation: 0, test: 0, 5x5: 0}
sft:
  config: configs/sft/tiny.yaml
  tiny: {head_dim: 32, num_attention_heads: 3, joined: true}
  max_steps: 900
  per_device_train_batch_size: 16
  bf16: true
  export_dtype: float32
  candidates: 1
probe:
  task_options: &mix {mazes: 0, turned: 0.75}
  count: 128
  rollouts: 8
  rare_effort: 0
  max_new_tokens: 90
grpo:
  config: configs/grpo/tiny.yaml
  task_options: *mix
  max_steps: 80
  per_device_train_batch_size: 256
  max_completion_length: 90
  bf16: true
  export_dtype: float32
  no_signal_steps: 0
  logging_steps: 8
  keep_candidates: true
eval: {sizes: {test: 400}, max_new_tokens: 110}
methods:
  sft: {}
  pope: {from: sft, probe: {}, grpo: {guidance: pope}}
  curriculum: {from: sft, probe: {}, grpo: {guidance: curriculum}}
  grpo: {from: sft, probe: {}, grpo: {guidance: none}}
jobs: 2
