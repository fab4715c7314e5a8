# LoRA on a frozen bfloat16 model, with 16 examples a step on one 24 GB GPU.
model_name_or_path: Qwen/Qwen2.5-3B
use_peft: true
lora_r: 32
lora_alpha: 64
frozen_dtype: bfloat16
max_length: 8192
num_train_epochs: 1
examples_per_step: 16
per_device_train_batch_size: 1
learning_rate: 2.0e-4
lr_scheduler_type: cosine
warmup_steps: 0.03
weight_decay: 0
bf16: true
gradient_checkpointing: true
