# Tree mode, trained from corner to corner, with three seeds. For any start and goal, see demo.yaml.
title: Tree mode, trained to 10x10
seeds: [0, 1, 2]
tasks:
  gridworld:
    task_options: {prompt: compact, decoys: 250, decoy_lines: 10, decoys_from: 4500}
    tests:
      mix: {sizes: {test: 600, 20x20: 150}}
      anywhere: {sizes: {test: 300}, task_options: {family: anywhere}}
      loops: {sizes: {test: 300}, task_options: {family: loops}}
      scatter: {sizes: {test: 100}, task_options: {family: scatter}}
data: {trace: se-cot-tree, count: 15000}
sft: {config: configs/sft/tiny.yaml, max_steps: 2500, curriculum: 0.3, candidates: 1}
eval: {block_tokens: 32}
methods:
  se-cot-tree: {}
jobs: 2

scales:
  pretrained:  # Tree mode with the paper's recipe, on one node of eight GPUs.
    tasks: {gridworld: {task_options: {prompt: full, decoys: 0, decoy_lines: 0}}}
    models:
      llama-3-8b: {sft: {config: configs/sft/llama-3-8b.yaml}}
      qwen2.5-7b: {sft: {config: configs/sft/qwen2.5-7b.yaml}}
    data: {count: null}
    sft: {max_steps: null, curriculum: null, candidates: null}
    eval: {block_tokens: 128}
    cluster:
      gpus: 8
      cpus: 32
      memory: 250G
      time: "12:00:00"
      accelerate: configs/accelerate/fsdp2.yaml
    jobs: 1
