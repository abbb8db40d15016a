# Two nodes of 8 GPUs, without SLURM. Run on each node, with its own --machine_rank:
#
#   accelerate launch --config_file scripts/accelerate/multi_node.yaml --main_process_ip NODE0 --machine_rank 0 sft.py ...
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
machine_rank: 0
num_processes: 16  # over all nodes
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: "no"  # the scripts choose: see --precision
use_cpu: false
