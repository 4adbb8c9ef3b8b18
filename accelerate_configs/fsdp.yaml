# FSDP2: weights, gradients and optimizer state are sharded, a decoder layer to a unit.
# Set the number of ranks with --num_processes.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_offload_params: false
  fsdp_state_dict_type: FULL_STATE_DICT
num_machines: 1
num_processes: 2
