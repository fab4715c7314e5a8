# One node of eight GPUs. For another number, give --num_processes.
distributed_type: FSDP
compute_environment: LOCAL_MACHINE
num_machines: 1
num_processes: 8
rdzv_backend: static
same_network: true
mixed_precision: "no"  # The recipe's bf16 decides.
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: SHARDED_STATE_DICT
  fsdp_cpu_ram_efficient_loading: false
