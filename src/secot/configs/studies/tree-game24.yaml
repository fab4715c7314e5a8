# Tree mode on Game of 24. Training keeps 20 states per depth, and decoding expands all of them.
title: Tree mode on Game of 24
tasks:
  game24:
    task_options: {prompt: compact}
    tests:
      test: {sizes: {test: 100}}
      five: {sizes: {five-numbers: 10}, max_new_tokens: 50000, block_tokens: 700}
data: {trace: se-cot-tree, search_width: 20, sizes: {five-numbers: 0}}
sft:
  config: configs/sft/tiny.yaml
  max_steps: 2400
  per_device_train_batch_size: 1
  train_sampling_strategy: random
  muon_learning_rate: 0.008
  learning_rate: 0.004
  candidates: 1
  validation_count: 0
  tiny: {num_hidden_layers: 3, head_dim: 32, num_attention_heads: 4, rope_theta: 10000}
eval: {block_tokens: 500}
methods:
  se-cot-tree: {}
