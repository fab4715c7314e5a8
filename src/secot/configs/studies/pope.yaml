# Three ways to train on hard problems only, with equal numbers of rollouts. A problem is hard if
# 128 unguided rollouts all fail. The start knows worlds up to 4x4, and evaluation is unguided.
title: Does guidance help where no rollout succeeds?
tasks:
  gridworld:
    task_options: {prompt: compact, extent: 6, train_size: 6, test_size: 6}
    tests:
      corners: {}
      anywhere: {task_options: {family: anywhere}}
      loops: {task_options: {family: loops}}
data: {trace: cot, count: 8000, task_options: {train_size: 4}}
sft:
  config: configs/sft/tiny.yaml
  max_steps: 1000
  per_device_train_batch_size: 16
  train_sampling_strategy: random
  candidates: 1
  tiny: {head_dim: 32, num_attention_heads: 3}
grpo:
  config: configs/grpo/tiny.yaml
  count: 300
  only_hard: true
  no_signal_steps: 0
  task_options: {train_size: 5}
eval: {sizes: {test: 400}, task_options: {test_size: 5}, max_new_tokens: 200}
methods:
  sft: {}
  grpo: {from: sft, grpo: {guidance: none}}
  pope: {from: sft, grpo: {guidance: pope}}
  curriculum: {from: sft, grpo: {guidance: curriculum}}
jobs: 2
