# SE-CoT, CoT and direct answers as one sequence. All start from one model, which learns arithmetic
# from tree-mode blocks. Each then trains twice, with batches of about equally many tokens.
title: Game of 24 as one sequence
tasks:
  game24:
    task_options: {prompt: compact, order: shuffled}
    tests:
      ascending: {sizes: {test: 100}, task_options: {order: ascending}}
      shuffled: {sizes: {test: 100}}
data: {sizes: {five-numbers: 0}}
sft:
  config: configs/sft/tiny.yaml
  muon_learning_rate: 0.006
  learning_rate: 0.003
  train_sampling_strategy: random
  bf16: true
  export_dtype: float32
  candidates: 1
  validation_count: 0
eval: {max_new_tokens: 500}
methods:
  arithmetic:
    task_options: {moves: whole}
    data: {trace: se-cot-tree, search_width: 4, sizes: {train: 8000}}
    sft:
      tiny:
        hidden_size: 128
        intermediate_size: 256
        num_hidden_layers: 4
        num_attention_heads: 4
        head_dim: 32
        rope_theta: 10000
      max_steps: 1200
      per_device_train_batch_size: 4
      learning_rate: 0.004
      train_sampling_strategy: sequential
    evaluate: false

  se-cot-start:
    from: arithmetic
    task_options: {moves: judged}
    # Four numbers have at most 24 whole-number moves, so this width drops none.
    data: &search {trace: se-cot, marked: true, search_width: 24}
    sft: {max_steps: 450, per_device_train_batch_size: 18}
    evaluate: false
  se-cot:
    from: se-cot-start
    data: *search
    sft: {max_steps: 900, per_device_train_batch_size: 18, data_seed: 1}

  cot-start:
    from: arithmetic
    data: {trace: cot}
    sft: {max_steps: 450, per_device_train_batch_size: 32}
    evaluate: false
  cot:
    from: cot-start
    data: {trace: cot}
    sft: {max_steps: 900, per_device_train_batch_size: 34, data_seed: 1}

  direct-start:
    from: arithmetic
    data: {trace: direct}
    sft: {max_steps: 450, per_device_train_batch_size: 64}
    evaluate: false
  direct:
    from: direct-start
    data: {trace: direct}
    sft: {max_steps: 900, per_device_train_batch_size: 72, data_seed: 1}
