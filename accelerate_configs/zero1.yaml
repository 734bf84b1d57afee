# ZeRO-1: the optimiser's state is spread over the GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 8
deepspeed_config:
  deepspeed_multinode_launcher: standard
  zero_stage: 1
  gradient_accumulation_steps: auto
  gradient_clipping: auto
