# How far tree mode carries: trained to 10x10, and tested on exactly 60x60.
title: Tree mode, tested at six times the side that was trained on
tasks:
  gridworld:
    task_options: {prompt: compact, extent: 60, test_size: 60}
    tests:
      corners: {task_options: {family: tree}}
      anywhere: {task_options: {family: anywhere}}
      loops: {task_options: {family: loops}, sizes: {60x60: 10}, max_new_tokens: 45000}
data: {trace: se-cot-tree, sizes: {validation: 0, test: 0, 60x60: 0}}
sft: {config: configs/sft/tiny.yaml, per_device_train_batch_size: 12, bf16: true, candidates: 1}
eval: {sizes: {60x60: 30}, block_tokens: 32}
methods:
  first stage:  # A 60x60 prompt lists about 1,400 obstacles, so the decoys go as far.
    data:
      sizes: {train: 25200}
      task_options: {family: mixed, decoys: 1800, decoy_lines: 20, decoy_starts: 40, decoys_from: 14400}
    sft:
      tiny: {hidden_size: 128, rope_theta: 1.0e+24}
      max_steps: 2100
      max_blocks: 10
      curriculum: 0.25
    evaluate: false
  second stage:  # Fewer blocks and starts, to teach the goal's marker. The embeddings hardly move.
    from: first stage
    data:
      seed: 1
      sizes: {train: 7200}
      task_options: {family: mixed, decoys: 1800, decoy_lines: 20, decoy_starts: 6, decoys_from: 5400}
    sft: {max_steps: 600, max_blocks: 5, muon_learning_rate: 0.004, learning_rate: 1.0e-4}
    evaluate: false
  se-cot-tree:  # Long prompts again, which the second stage lets it forget.
    from: second stage
    data:
      seed: 2
      sizes: {train: 3200}
      task_options: {family: mixed, decoys: 1800, decoy_lines: 20, decoy_starts: 6, decoys_from: 0}
    sft:
      max_steps: 400
      per_device_train_batch_size: 8
      max_blocks: 16
      muon_learning_rate: 0.003
      learning_rate: 1.0e-4
