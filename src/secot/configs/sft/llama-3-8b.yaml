# The SES paper's recipe, for one node of eight 80 GB GPUs under configs/accelerate/fsdp2.yaml.
model_name_or_path: meta-llama/Meta-Llama-3-8B
max_length: 8192
num_train_epochs: 1
per_device_train_batch_size: 2
learning_rate: 2.0e-5
lr_scheduler_type: cosine
warmup_steps: 0.03
weight_decay: 0
bf16: true
gradient_checkpointing: true
train_sampling_strategy: batch_rebalance  # Ranks get equal shares of the tokens of a step.
# On 50,000 rows the first of five snapshots is step 625, the paper's headline checkpoint.
candidates: 5
