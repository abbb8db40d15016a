#!/usr/bin/env bash
#SBATCH --job-name=nanoground-sft
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
#
# Runs sft.py with one task for each GPU. Ten minutes before the time limit it saves, requeues itself and resumes.
#
#   sbatch [--nodes=2] scripts/slurm/sft.sh --data data/sft.parquet --output_dir runs/sft
#
# Submit from the repository, or export NANOGROUND_DIR. PYTHON names the interpreter.
exec bash "${NANOGROUND_DIR:-.}/scripts/slurm/train.sh" sft "$@"
