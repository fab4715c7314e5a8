# SE-CoT as one sequence at a laptop's scale: trained to 6x6, tested to 9x9, and without decoys.
title: What helps SE-CoT as one sequence?
tasks:
  gridworld:
    task_options: {prompt: compact, train_size: 6, test_size: 9, extent: 9, mazes: 0.5}
    tests:
      corners: {}
      anywhere: {task_options: {family: anywhere}}
      loops: {task_options: {family: loops}}
data: {count: 12000, marked: true}
sft:
  config: configs/sft/tiny.yaml
  tiny: {num_hidden_layers: 5, joined: true}
  max_steps: 1500
  per_device_train_batch_size: 8
  muon_learning_rate: 0.008
  learning_rate: 0.004
  curriculum: 0.15
  position_gaps: 400
  candidates: 1
  bf16: true
  export_dtype: float32
eval: {sizes: {test: 300}, budget_ratio: 1.5}
methods:
  se-cot: {}
  prose prompt: {task_options: {prompt: full}}
  no curriculum: {sft: {curriculum: 0}}
  no mazes: {task_options: {mazes: 0}}
  no mazes, depth first: {task_options: {mazes: 0}, data: {depth_first: true}}
  not factored: {sft: {tiny: {factored: false}}}
jobs: 2
