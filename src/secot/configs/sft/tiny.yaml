# A model of about 0.5M parameters, from nothing, for a CPU.
model_name_or_path: tiny
max_steps: 2000
per_device_train_batch_size: 6
muon_learning_rate: 0.012
learning_rate: 0.006
weight_decay: 0.1
adam_beta2: 0.98
warmup_steps: 0.02
lr_scheduler_type: linear
logging_steps: 50
validation: {max_new_tokens: 1500}
train_sampling_strategy: sequential
