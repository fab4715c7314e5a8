# Trained to 5 hops and tested to 10, or to 20 in tree mode. SE-CoT, CoT and direct take about
# the same processor time.
title: Does search help on ProntoQA?
tasks:
  prontoqa:
    task_options: {train_denials: 0.25}
    tests:
      mix: {sizes: {test: 600}}
  long proofs:
    task: prontoqa
    task_options: {train_denials: 0.25, test_hops: 20, kinds: 80, distractors: 60}
    tests:
      mix: {sizes: {test: 100, 20-hops: 100}, max_new_tokens: 2000, block_tokens: 16}
data: {count: 24000}
sft:
  config: configs/sft/tiny.yaml
  tiny:
    hidden_size: 128
    intermediate_size: 128
    num_hidden_layers: 3
    num_attention_heads: 4
    head_dim: 32
    rope_theta: 1.0e+6
    look_back: true
  max_steps: 2000
  per_device_train_batch_size: 12
  muon_learning_rate: 0.008
  learning_rate: 0.006
  curriculum: 0.25
  candidates: 1
  validation_count: 0
  bf16: true
  export_dtype: float32
eval: {max_new_tokens: 400}
methods:
  se-cot:
    tasks: [prontoqa]
    data: {trace: se-cot}
  cot:
    tasks: [prontoqa]
    data: {trace: cot, count: 27600}
    sft: {max_steps: 2300}
  algorithm 2:
    tasks: [prontoqa]
    from: cot
    data: {trace: se-cot, marked: true, proposer: cot, count: 2400, seed: 1, step_tokens: 6}
    sft: &further {max_steps: 600, muon_learning_rate: 0.005, learning_rate: 0.003, curriculum: 0}
  cot trained on:  # As many more steps, on the solver's traces.
    tasks: [prontoqa]
    from: cot
    data: {trace: cot, count: 7200, seed: 1}
    sft: *further
  direct:
    tasks: [prontoqa]
    data: {trace: direct}
    sft: {per_device_train_batch_size: 24, curriculum: 0.5}
  se-cot-tree:
    tasks: [long proofs]
    data: {trace: se-cot-tree, count: 20000}
    sft: {per_device_train_batch_size: 10, curriculum: 0.3, position_gaps: 100}
jobs: 2
