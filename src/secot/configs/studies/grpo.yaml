# A short SFT teaches a tiny model the form of an answer. GRPO goes on from rewards alone.
title: Does GRPO learn?
seeds: [0, 1, 2]
tasks:
  gridworld:
    task_options: {prompt: compact, extent: 5, train_size: 5, test_size: 5}
    tests:
      corners: {}
      anywhere: {task_options: {family: anywhere}, max_new_tokens: 80}
      loops: {task_options: {family: loops}, max_new_tokens: 80}
data: {trace: direct, count: 4000}
sft:
  config: configs/sft/tiny.yaml
  max_steps: 150
  per_device_train_batch_size: 16
  train_sampling_strategy: random
  candidates: 1
  tiny: {head_dim: 32, num_attention_heads: 3}
grpo:
  config: configs/grpo/tiny.yaml
  count: 4000
  max_steps: 300
  per_device_train_batch_size: 256
  max_completion_length: 20
eval: {sizes: {test: 400}, max_new_tokens: 20}
methods:
  sft: {}
  grpo: {from: sft, grpo: {}}
jobs: 2
