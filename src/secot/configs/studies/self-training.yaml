title: Self-training, from a solver's traces of at most 6x6
tasks:
  gridworld:
    task_options: {prompt: compact, family: mixed, train_size: 6}
data: {sizes: {validation: 0, test: 0, 20x20: 0}}
sft:
  config: configs/sft/tiny.yaml
  muon_learning_rate: 0.008
  learning_rate: 0.004
  candidates: 1
eval: {budget_ratio: 1.5}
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
    evaluate: false
jobs: 2
scales:
  small:
    title: Self-training, from a solver's traces of at most 4x4
    tasks:
      gridworld:
        task_options: {train_size: 4, test_size: 8, extent: 8}
    data: {sizes: {20x20: null, 8x8: 0}}
    eval: {sizes: {test: 300}}
    methods:
      se-cot:
        task_options: {decoys: 20, decoy_lines: 3, decoys_from: 2000}
        data: {sizes: {train: 8000}}
        sft: {tiny: {num_hidden_layers: 3}, max_steps: 1000, position_gaps: 200}
      self-trained se-cot:
        from: se-cot
        self_training:
          rounds: 3
          count: 600
          sft:
            max_steps: -1
            num_train_epochs: 1
            per_device_train_batch_size: 4
            muon_learning_rate: 0.002
            learning_rate: 0.001
            position_gaps: 200
