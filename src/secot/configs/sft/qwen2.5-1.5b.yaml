# The SES paper's recipe. It fits one GPU of 40 or 80 GB.
model_name_or_path: Qwen/Qwen2.5-1.5B
max_length: 8192
num_train_epochs: 1
examples_per_step: 16
per_device_train_batch_size: 2
learning_rate: 2.0e-5
lr_scheduler_type: cosine
warmup_steps: 0.03
weight_decay: 0
bf16: true
gradient_checkpointing: true
candidates: 5
