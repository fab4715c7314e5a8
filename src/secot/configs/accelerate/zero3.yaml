# One node of eight GPUs. For another number, give --num_processes.
distributed_type: DEEPSPEED
compute_environment: LOCAL_MACHINE
num_machines: 1
num_processes: 8
rdzv_backend: static
same_network: true
mixed_precision: "no"  # The recipe's bf16 decides.
deepspeed_config:
  zero_stage: 3
  deepspeed_multinode_launcher: standard
  zero3_init_flag: false
