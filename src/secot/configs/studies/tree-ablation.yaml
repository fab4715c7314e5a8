# What tree mode needs, when it is trained from corner to corner.
title: What matters in tree mode?
tasks:
  gridworld:
    task_options: {prompt: compact, decoys: 250, decoy_lines: 10, decoys_from: 4500}
    tests:
      corners: {}
      anywhere: {task_options: {family: anywhere}}
      loops: {task_options: {family: loops}}
data: {trace: se-cot-tree, sizes: {train: 12000, validation: 50, test: 0, 20x20: 0}}
sft: {config: configs/sft/tiny.yaml, curriculum: 0.375, candidates: 2}
eval: {sizes: {test: 150, 20x20: 40}, problem_seed: 7, block_tokens: 32}
methods:
  no change: {}
  no decoys: {task_options: {decoys: 0, decoy_lines: 0}}
  decoys from the start: {task_options: {decoys_from: 0}}
  cells not factored: {sft: {tiny: {factored: false}}}
jobs: 2
