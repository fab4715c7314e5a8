# SE-CoT as one sequence, with 4M parameters, for a GPU. The baselines have the same recipe.
title: SE-CoT as one sequence, trained to 10x10
tasks:
  gridworld:
    task_options:
      prompt: compact
      mazes: 0.4
      decoys: 250
      decoy_lines: 10
      decoy_starts: 20
      decoy_expansions: 100
      decoys_from: 8000
    tests:
      corners: {}
      anywhere: {task_options: {family: anywhere}}
      loops: {task_options: {family: loops}}
data: {count: 64000}
sft:
  config: configs/sft/tiny.yaml
  tiny: {hidden_size: 256, intermediate_size: 512, num_hidden_layers: 6, num_attention_heads: 4}
  max_steps: 4000
  per_device_train_batch_size: 16
  muon_learning_rate: 0.006
  learning_rate: 0.003
  curriculum: 0.125
  position_gaps: 3000
  gradient_checkpointing: false
  candidates: 1
  validation_count: 0
eval: {sizes: {test: 300, 20x20: 50}, budget_ratio: 1.5}
methods:
  se-cot: &se-cot {data: &marked {marked: true}, sft: &joined {tiny: {joined: true}}}
  cot: {data: {trace: cot}}
  direct: {data: {trace: direct}}
jobs: 3

scales:
  ablation:
    methods:
      cot: null
      direct: null
      not joined: {data: *marked}
      no position gaps: {data: *marked, sft: {<<: *joined, position_gaps: 0}}
      no curriculum: {data: *marked, sft: {<<: *joined, curriculum: 0}}
      no mazes: {<<: *se-cot, task_options: {mazes: 0}}
      no decoy search: {<<: *se-cot, task_options: {decoy_starts: 0, decoy_expansions: 0}}
    jobs: 6
