# Does I_eff predict reach for a pretrained model, with its own tokenizer and the prose prompt?
# On GSM8K, and in worlds with loops, a rollout can hit without writing the guidance itself.
title: Does I_eff predict reach on SmolLM2?
tasks:
  gsm8k:
    data: {count: 192}
    sft:
      per_device_train_batch_size: 3
      learning_rate: 2.0e-4
      lr_scheduler_kwargs: {num_decay_steps: 40}
      warmup_steps: 5
    probe:
      splits: [test]
      count: 220
      max_guidance_steps: 3
      temperature: 0.7
      max_new_tokens: 220
  gridworld:
    task_options: {family: mixed, extent: 10, train_size: 5, test_size: 7}
    data: {count: 1120}
    probe:
      task_options: {family: loops}
      sizes: {test: 56}
      max_guidance_steps: 4
      max_new_tokens: 120
models: {smollm2: {path: HuggingFaceTB/SmolLM2-135M}}
data: {trace: cot}
sft:
  per_device_train_batch_size: 4
  bf16: true
  export_dtype: float32
  learning_rate: 4.0e-4
  adam_beta2: 0.98
  lr_scheduler_type: warmup_stable_decay
  lr_scheduler_kwargs: {num_decay_steps: 100}
  warmup_steps: 15
  candidates: 1
  validation_count: 0
probe: {rollouts: 4, rare_effort: 0, spectral_gap: false, dtype: bfloat16, draft: false, chunk: 128}
methods:
  cot: {probe: {}, evaluate: false}
