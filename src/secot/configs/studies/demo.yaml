# What `secot demo` runs. Each method has its own recipe, chosen on worlds of problem_seed 7. The
# three that write one sequence train for about the same time, and on a smaller range than tree mode.
title: Gridworld, tested to twice the side that was trained on
tasks:
  gridworld:
    task_options: {prompt: compact}
    tests:
      corners: {task_options: {family: tree}}
      anywhere: {task_options: {family: anywhere}}
      loops: {task_options: {family: loops}}
data: {sizes: {validation: 0, test: 0, 20x20: 0}}
sft: {config: configs/sft/tiny.yaml, candidates: 1, validation_count: 0}
eval: {sizes: {test: 400}}
methods:
  se-cot: &se-cot
    task_options: &augmented
      family: mixed
      train_size: 5
      mazes: 0.5
      decoys: 60
      decoy_lines: 6
      decoys_from: 3000
    data: {trace: se-cot, marked: true, sizes: {train: 26400}}
    sft:
      tiny: {num_hidden_layers: 4, joined: true}
      max_steps: 3300
      per_device_train_batch_size: 8
      muon_learning_rate: 0.008
      learning_rate: 0.004
      curriculum: 0.1
      position_gaps: 600
    eval: &to-10x10 {task_options: {test_size: 10}, budget_ratio: 1.5}
  cot:
    task_options: &few-decoys
      family: mixed
      train_size: 5
      decoys: 20
      decoy_lines: 3
      decoys_from: 43500
    data: {trace: cot, sizes: {train: 87000}}
    sft:
      tiny: {num_hidden_layers: 3, num_attention_heads: 4, head_dim: 32, joined: true}
      max_steps: 3000
      per_device_train_batch_size: 29
      muon_learning_rate: 0.008
      learning_rate: 0.004
      position_gaps: 120
    eval: *to-10x10
  direct:
    task_options: {<<: *few-decoys, decoys_from: 59400}
    data: {trace: direct, sizes: {train: 118800}}
    sft:
      tiny: {num_hidden_layers: 4, num_attention_heads: 4, head_dim: 32}
      max_steps: 4400
      per_device_train_batch_size: 27
      muon_learning_rate: 0.008
      learning_rate: 0.004
      position_gaps: 40
    eval: *to-10x10
  se-cot-tree:
    task_options: {family: mixed, decoys: 250, decoy_lines: 10, decoy_starts: 30, decoys_from: 9000}
    data: {trace: se-cot-tree, sizes: {train: 33600}}
    sft: {max_steps: 2800, per_device_train_batch_size: 12, max_blocks: 12, curriculum: 0.25}
    eval: {block_tokens: 32}
jobs: 2

scales:
  unmarked:  # The paper's headline trace, from the start or after the marked one.
    methods:
      unmarked: {<<: *se-cot, data: {trace: se-cot, sizes: {train: 26400}}}
      marked then unmarked:
        from: se-cot
        task_options: {decoys_from: 0}
        data: {trace: se-cot, seed: 1, sizes: {train: 24000}}
        sft:
          max_steps: 3000
          per_device_train_batch_size: 8
          muon_learning_rate: 0.006
          learning_rate: 0.001
          position_gaps: 600
        eval: *to-10x10
  control:  # How much of SE-CoT's lead do its augmentations give to CoT, at the same compute?
    methods:
      augmented cot:
        task_options: {<<: *augmented, decoys_from: 6000}
        data: {trace: cot, sizes: {train: 48000}}
        sft:
          tiny: {num_hidden_layers: 3, num_attention_heads: 4, head_dim: 32, joined: true}
          max_steps: 3000
          per_device_train_batch_size: 16
          muon_learning_rate: 0.008
          learning_rate: 0.004
          curriculum: 0.1
          position_gaps: 600
        eval: *to-10x10
