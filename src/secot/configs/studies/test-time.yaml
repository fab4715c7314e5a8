# Every test-time baseline, on a small instruction-tuned model that a CPU can run.
title: Baselines at test time
tasks: [gsm8k]
models: {smollm2: {path: HuggingFaceTB/SmolLM2-135M-Instruct}}
eval: {count: 12, max_new_tokens: 512}
methods:
  0-shot: {from: base}
  1-shot: {from: base, eval: {shots: 1}}
  2-shot: {from: base, eval: {shots: 2}}
  4-shot: {from: base, eval: {shots: 4}}
  self-consistency: {from: base, eval: {shots: 2, method: self-consistency, samples: 4}}
  pass@k: {from: base, eval: {shots: 2, method: pass@k, samples: 4}}
  tot:
    from: base
    eval: {method: tot, tot: {breadth: 2, proposals: 2, max_depth: 3, step_tokens: 48}}
