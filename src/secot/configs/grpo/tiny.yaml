# For a tiny SFT export on a CPU. Name it as --model_name_or_path.
max_steps: 150
num_generations: 8
per_device_train_batch_size: 64
learning_rate: 3.0e-4
beta: 0
temperature: 1
max_completion_length: 200
guidance_place: reply
validation: {max_new_tokens: 200}
