# Tree mode on Game of 24. Training keeps a few states per depth, and decoding expands all of them.
title: Tree mode on Game of 24
tasks:
  game24:
    task_options: {prompt: compact, train_largest: 16}
    tests:
      test: {sizes: {test: 100}}
      five: {sizes: {five-numbers: 10}, max_new_tokens: 1000000, block_tokens: 700}
data: {trace: se-cot-tree, search_width: 15, sizes: {five-numbers: 0}}
sft:
  config: configs/sft/tiny.yaml
  tiny:
    hidden_size: 128
    intermediate_size: 256
    num_hidden_layers: 3
    num_attention_heads: 4
    head_dim: 32
    rope_theta: 10000
  max_steps: 5200
  per_device_train_batch_size: 1
  train_sampling_strategy: random
  muon_learning_rate: 0.006
  learning_rate: 0.003
  bf16: true
  export_dtype: float32
  candidates: 1
  validation_count: 0
eval: {block_tokens: 500}
methods:
  se-cot-tree: {}

scales:
  gpu:
    seeds: [0, 1, 2]
    data: {search_width: 30}
    sft:
      tiny: {hidden_size: 256, intermediate_size: 512, num_hidden_layers: 4, num_attention_heads: 8}
      max_steps: 3500
      per_device_train_batch_size: 2
      gradient_checkpointing: false
      export_dtype: auto
    jobs: 3
