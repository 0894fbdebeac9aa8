# DDP on the GPUs of one machine. Pass the GPU count to accelerate launch as --num_processes.
# Precision, gradient accumulation and gradient clipping are flags of winsum train.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
