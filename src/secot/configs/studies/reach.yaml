# Does I_eff predict reach? The tiny model knows worlds up to 4x4, and is probed up to 6x6.
title: Does I_eff predict reach?
tasks:
  gridworld:
    task_options: {prompt: compact, extent: 6, train_size: 6, test_size: 6}
data: {trace: cot, count: 8000, task_options: {train_size: 4}}
sft:
  config: configs/sft/tiny.yaml
  max_steps: 1000
  per_device_train_batch_size: 16
  train_sampling_strategy: random
  candidates: 1
  tiny: {head_dim: 32, num_attention_heads: 3}
probe: {count: 100, temperatures: [0.5, 1.5], max_new_tokens: 160}
methods:
  cot: {probe: {}, evaluate: false}
  se-cot:
    data: {trace: se-cot, marked: true}
    sft: {per_device_train_batch_size: 6}
    probe: {count: 40, rollouts: 16, rare_effort: 0, max_new_tokens: 500}
    evaluate: false
jobs: 2
