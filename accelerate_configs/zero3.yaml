# ZeRO-3: the weights are spread over the GPUs too.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 8
deepspeed_config:
  deepspeed_multinode_launcher: standard
  zero_stage: 3
  gradient_accumulation_steps: auto
  gradient_clipping: auto
  zero3_init_flag: true  # each rank loads only its shard
  zero3_save_16bit_model: true  # save a whole model, not shards
