# Where tree mode breaks: grids past 20x20 in a range of 40, and proofs of twice the trained length.
title: How far does tree mode carry?
tasks:
  gridworld:
    task_options: {prompt: compact, extent: 40, decoys: 400, decoy_lines: 20, decoys_from: 4500}
    data: {count: 12000}
    sft: {curriculum: 0.375}
    tests:
      20x20: {sizes: {20x20: 30}}
      30x30: {sizes: {30x30: 20}, task_options: {test_size: 30}}
      40x40: {sizes: {40x40: 15}, task_options: {test_size: 40}}
  prontoqa:
    data: {count: 16000}
    sft: {per_device_train_batch_size: 8, curriculum: 0.3, tiny: {num_hidden_layers: 3, rope_theta: 1.0e+8}}
    eval: {sizes: {test: 200, 10-hops: 50}, max_new_tokens: 3000}
data: {trace: se-cot-tree}
sft: {config: configs/sft/tiny.yaml, candidates: 1}
eval: {block_tokens: 48}
methods:
  se-cot-tree: {}
jobs: 2
