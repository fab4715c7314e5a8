# For a tiny SFT export on a CPU. Name it as --model_name_or_path.
max_steps: 250
num_generations: 8
per_device_train_batch_size: 64
learning_rate: 5.0e-4
lr_scheduler_type: linear
warmup_steps: 0.2
adam_epsilon: 1.0e-4  # At 1e-8, Adam turns the faint gradients of unused tokens into full steps.
beta: 0
temperature: 1
max_completion_length: 120
guidance_place: reply
candidates: 1
