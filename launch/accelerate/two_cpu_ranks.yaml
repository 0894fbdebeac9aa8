# DDP between two processes on the CPU, even on a machine with GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU # without MPI, MULTI_CPU starts only one process
gpu_ids: "-1,-1" # hides every GPU; Accelerate requires two entries
num_machines: 1
num_processes: 2
