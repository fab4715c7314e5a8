# A pretrained model, with its own tokenizer and the paper's prose prompt, learns tree mode on a CPU.
# Small grids teach it to look a cell up. Then decoys teach it that a far cell is no different.
title: A pretrained model, trained to 10x10
tasks:
  gridworld:
    tests:
      corners: {}
      anywhere: {task_options: {family: anywhere}}
      loops: {task_options: {family: loops}}
models: {smollm2: {path: HuggingFaceTB/SmolLM2-135M}}
data: {trace: se-cot-tree}
sft:
  per_device_train_batch_size: 2
  bf16: true
  export_dtype: float32
  adam_beta2: 0.98
  lr_scheduler_type: warmup_stable_decay
  lr_scheduler_kwargs: {num_decay_steps: 150}
  warmup_steps: 20
  candidates: 1
  validation_count: 0
eval: {sizes: {test: 200}, block_tokens: 64, dtype: bfloat16}
methods:
  small grids:
    data: {count: 1400, task_options: {train_size: 5, mazes: 0.3}}
    sft: {max_blocks: 8, learning_rate: 4.0e-4}
    evaluate: false
  se-cot-tree:
    from: small grids
    data: {count: 1000, task_options: {mazes: 0.3, decoys: 40, lookalikes: 0.3, decoy_blocks: 8}}
    sft: {max_blocks: 10, learning_rate: 3.0e-4}

scales:
  gpu:  # The paper's recipe and data, with no decoys, on one node of eight GPUs.
    models:
      smollm2: null
      qwen2.5-7b: {sft: {config: configs/sft/qwen2.5-7b.yaml}}
      llama-3-8b: {sft: {config: configs/sft/llama-3-8b.yaml}}
    sft: null
    eval: null
    methods:
      small grids: null
      se-cot-tree: {from: null, data: null, sft: null, eval: {block_tokens: 128}}
      se-cot: {data: {trace: se-cot}}
      cot: {data: {trace: cot}}
    cluster:
      gpus: 8
      cpus: 32
      memory: 250G
      time: "12:00:00"
      accelerate: configs/accelerate/fsdp2.yaml
      data: {cpus: 16, memory: 32G}
      eval: {cpus: 8, memory: 64G}
      report: {cpus: 1, memory: 16G}
