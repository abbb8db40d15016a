#!/usr/bin/env bash
#SBATCH --job-name=nanoground-evaluate
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=64G
#SBATCH --time=12:00:00
#
# Runs evaluate.py on one GPU.
#
#   sbatch scripts/slurm/evaluate.sh --model runs/grpo/final --data data/test.parquet --output_dir eval/grpo
#
# Submit from the repository, or export NANOGROUND_DIR. PYTHON names the interpreter.
exec "${PYTHON:-python}" "${NANOGROUND_DIR:-.}/evaluate.py" "$@"
