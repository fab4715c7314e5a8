title: Self-training from 6x6
tasks:
  gridworld:
    task_options: {prompt: compact, family: mixed, train_size: 6}
data: {sizes: {validation: 0, test: 0, 20x20: 0}}
sft:
  config: configs/sft/tiny.yaml
  muon_learning_rate: 0.008
  learning_rate: 0.004
  candidates: 1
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
  cot:
    data: {trace: cot, sizes: {train: 96000}}
    sft:
      tiny: {num_hidden_layers: 3, num_attention_heads: 4, head_dim: 32, joined: true}
      max_steps: 3000
      per_device_train_batch_size: 32
    evaluate: false
jobs: 2
