# ZeRO-2 on the GPUs of one machine. Pass the GPU count to accelerate launch as --num_processes.
# It has no relative paths, so it works from any directory; pass --deepspeed FILE for more settings.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 2
  deepspeed_multinode_launcher: standard # the default, pdsh, needs ssh between the nodes
num_machines: 1
num_processes: 2
