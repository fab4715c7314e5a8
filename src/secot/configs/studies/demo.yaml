# What `secot demo` runs. Every method has the same worlds, augmentations, model and steps.
title: Gridworld, trained to 10x10 and tested to 20x20
tasks:
  gridworld:
    task_options: {prompt: compact, decoys: 250, decoy_lines: 10, decoys_from: 4500}
data: {sizes: {train: 12000, validation: 50, test: 0, 20x20: 0}}
sft: {config: configs/sft/tiny.yaml, curriculum: 0.375, candidates: 2}
eval: {sizes: {test: 500, 20x20: 50}, max_new_tokens: 6000, block_tokens: 32}
methods:
  se-cot-tree: {data: {trace: se-cot-tree}}
  # In minutes, a tiny model learns next to nothing from the paper's breadth-first, unmarked form.
  se-cot: {data: {trace: se-cot, depth_first: true, marked: true}, eval: &loops {budget_ratio: 1.5}}
  cot: {data: {trace: cot}, eval: *loops}
  direct: {data: {trace: direct}, eval: *loops}
jobs: 2
