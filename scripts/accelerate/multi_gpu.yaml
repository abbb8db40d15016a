# One node of 8 GPUs; --num_processes sets another number. To shard the model, add --fsdp to the script's own flags.
#
#   accelerate launch --config_file scripts/accelerate/multi_gpu.yaml sft.py ...
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
machine_rank: 0
num_processes: 8
mixed_precision: "no"  # the scripts choose: see --precision
use_cpu: false
