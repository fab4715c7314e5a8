# Two nodes of eight GPUs. Each node's launcher also needs --machine_rank, --main_process_ip and
# --main_process_port. For other sizes, give --num_machines and --num_processes.
distributed_type: FSDP
compute_environment: LOCAL_MACHINE
num_machines: 2
num_processes: 16
rdzv_backend: static
same_network: true
mixed_precision: "no"  # The recipe's bf16 decides.
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: SHARDED_STATE_DICT
  fsdp_cpu_ram_efficient_loading: false
