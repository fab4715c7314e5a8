# Two nodes of eight GPUs. Each node's launcher also needs --machine_rank, --main_process_ip and
# --main_process_port. For other sizes, give --num_machines and --num_processes.
distributed_type: DEEPSPEED
compute_environment: LOCAL_MACHINE
num_machines: 2
num_processes: 16
rdzv_backend: static
same_network: true
mixed_precision: "no"  # The recipe's bf16 decides.
deepspeed_config:
  zero_stage: 3
  deepspeed_multinode_launcher: standard
  zero3_init_flag: false
