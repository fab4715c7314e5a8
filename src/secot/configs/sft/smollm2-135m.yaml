# A real pretrained model that a CPU can take through training, though not to competence.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
max_steps: 40
per_device_train_batch_size: 2
learning_rate: 3.0e-4
candidates: 1
validation_count: 0
