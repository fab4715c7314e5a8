# SE-CoT and CoT learn from a solver's traces of at most 6x6, and then from their own answers.
# GRPO gets as many samples as five rounds do: 14,000.
title: Self-training, from a solver's traces of at most 6x6
tasks:
  gridworld:
    task_options: {prompt: compact, family: mixed, train_size: 6}
    tests:
      corners: {sizes: {test: 200}, task_options: {family: tree}}
      20x20: {sizes: {20x20: 30}, task_options: {family: tree}}
      anywhere: {sizes: {test: 100}, task_options: {family: anywhere}}
      loops: {sizes: {test: 100}, task_options: {family: loops}}
data: {sizes: {validation: 0, test: 0, 20x20: 0}}
sft:
  config: configs/sft/tiny.yaml
  muon_learning_rate: 0.008
  learning_rate: 0.004
  candidates: 1
eval: {budget_ratio: 1.2, chunk: 64}
self_training:
  rounds: 5
  count: 700
  temperature: 1
  problem_options: {family: tree}  # The frontier is sharp, but the model forgets the other families.
  in_reach: 0.2
  sft:
    max_steps: -1
    num_train_epochs: 1
    per_device_train_batch_size: 4
    muon_learning_rate: 0.002
    learning_rate: 0.001
methods:
  se-cot:
    task_options: {mazes: 0.5, decoys: 60, decoy_lines: 6, decoys_from: 3000}
    data: {trace: se-cot, marked: true, sizes: {train: 26400}}
    sft:
      tiny: {num_hidden_layers: 4, joined: true}
      max_steps: 3300
      per_device_train_batch_size: 8
      curriculum: 0.1
      position_gaps: 1200
  self-trained se-cot:
    from: se-cot
    self_training: {sft: {position_gaps: 1200}}
  grpo:
    from: se-cot
    grpo:
      config: configs/grpo/tiny.yaml
      task_options: {family: tree, train_size: 11, mazes: 0}
      count: 3500
      num_generations: 4
      per_device_train_batch_size: 56
      gradient_accumulation_steps: 5
      max_steps: 50
      learning_rate: 2.0e-4
      max_completion_length: 800
      candidates: 2
      validation_count: 100
  cot:  # On the family `mixed`, it did not learn its range in this time.
    task_options: {family: tree}
    data: {trace: cot, sizes: {train: 64000}}
    sft:
      tiny: {num_attention_heads: 3, head_dim: 32}
      max_steps: 4000
      per_device_train_batch_size: 16
      muon_learning_rate: 0.012
      learning_rate: 0.006
  self-trained cot:
    from: cot
    self_training: {sft: {num_train_epochs: 3, per_device_train_batch_size: 16}}
jobs: 2

scales:
  small:  # CoT alone, whose samples are short enough to gain within minutes.
    title: Self-training of CoT, from a solver's traces of at most 5x5
    tasks:
      gridworld:
        task_options: {train_size: 5, test_size: 8, extent: 8}
        tests: {corners: {sizes: {test: 500}}, 20x20: null}
    data: {sizes: {20x20: null, 8x8: 0}}
    eval: {chunk: null}
    self_training:
      rounds: 3
      count: 2000
      in_reach: 0.1
      sft: {muon_learning_rate: 0.004, learning_rate: 0.002}
    methods:
      se-cot: null
      self-trained se-cot: null
      grpo: null
      cot:
        data: {sizes: {train: 16000}}
        sft: {max_steps: 1000}
