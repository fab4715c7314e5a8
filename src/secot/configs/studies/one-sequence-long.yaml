# The best SE-CoT as one sequence that we have trained on a CPU.
title: SE-CoT as one sequence
tasks:
  gridworld:
    task_options: {prompt: compact, decoys: 100, decoy_lines: 10, decoys_from: 9000}
data: {count: 21000, depth_first: true, marked: true}
sft:
  config: configs/sft/tiny.yaml
  max_steps: 3500
  curriculum: 0.3
  candidates: 1
  bf16: true
  export_dtype: float32
  tiny: {num_hidden_layers: 3}
eval: {sizes: {test: 600}, budget_ratio: 1.5}
methods:
  se-cot: {}
