# Where tree mode breaks: grids of up to 60x60 after 10x10, and proofs of up to 14 hops after 5.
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
      anywhere: {sizes: {20x20: 30}, task_options: {family: anywhere}}
      loops: {sizes: {20x20: 30}, task_options: {family: loops}}
  wide gridworld:
    task: gridworld
    task_options: {prompt: compact, extent: 60, decoys: 400, decoy_lines: 20, decoys_from: 4500}
    data: {count: 12000}
    sft: {curriculum: 0.375}
    tests:
      40x40: {sizes: {40x40: 15}, task_options: {test_size: 40}}
      60x60: {sizes: {60x60: 10}, task_options: {test_size: 60}}
      anywhere: {sizes: {40x40: 15}, task_options: {test_size: 40, family: anywhere}}
      loops: {sizes: {40x40: 15}, task_options: {test_size: 40, family: loops}}
  prontoqa:
    data: {count: 36000}
    sft:
      tiny: {hidden_size: 128, num_hidden_layers: 3, num_attention_heads: 4, head_dim: 32, rope_theta: 1.0e+6}
      max_steps: 4500
      per_device_train_batch_size: 8
      muon_learning_rate: 0.006
      learning_rate: 0.003
      curriculum: 0.2
    eval: {max_new_tokens: 3000}
    tests:
      mix: {sizes: {test: 200, 10-hops: 50}}
      14-hops: {sizes: {14-hops: 50}, task_options: {test_hops: 14}}
data: {trace: se-cot-tree}
sft: {config: configs/sft/tiny.yaml, candidates: 1}
eval: {block_tokens: 48}
methods:
  se-cot-tree: {}
  longer:
    tasks: [prontoqa]
    from: se-cot-tree
    data: {seed: 1, count: 12000}
    sft: {max_steps: 1500, muon_learning_rate: 0.003, learning_rate: 0.0015, curriculum: 0}
jobs: 2
