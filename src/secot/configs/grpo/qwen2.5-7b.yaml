# Shao et al.'s GRPO, with 16 problems of 8 rollouts a step, for eight or more 80 GB GPUs under
# configs/accelerate/fsdp2.yaml.
# Give --task, or name an SFT export as --model_name_or_path.
model_name_or_path: Qwen/Qwen2.5-7B
loss_type: grpo
beta: 0.04
use_bias_correction_kl: false
learning_rate: 1.0e-6
max_steps: 625
num_generations: 8
examples_per_step: 16
per_device_train_batch_size: 4
temperature: 0.8
max_completion_length: 4096
bf16: true
gradient_checkpointing: true
use_vllm: true
vllm_mode: colocate
vllm_gpu_memory_utilization: 0.35
save_minutes: 30  # A checkpoint is about 90 GiB.
