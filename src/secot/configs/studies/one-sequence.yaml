# SE-CoT as one sequence, as in the paper, searched in two orders and without decoys.
title: What helps SE-CoT as one sequence?
tasks:
  gridworld:
    task_options: {prompt: compact, decoys: 250, decoy_lines: 10, decoys_from: 9000}
data: {sizes: {train: 9000, validation: 0, test: 0, 20x20: 0}, marked: true}
sft:
  config: configs/sft/tiny.yaml
  max_steps: 1500
  curriculum: 0.5
  candidates: 1
  bf16: true
  export_dtype: float32
eval: {sizes: {validation: 100, test: 60}, problem_seed: 7, max_new_tokens: 2000}
methods:
  depth first: {data: {depth_first: true}}
  breadth first: {}
  cot: {data: {trace: cot, marked: false}}
jobs: 2
