#!/usr/bin/env bash
# Ten minutes on one GPU before a day on many. It takes grpo.py's flags, less --output_dir, and runs on a CPU too.
#
#   scripts/gpu_check.sh --model runs/sft/final --data data/mgrounding/grpo.parquet --prompts_per_step 2
#
# Give --prompts_per_step one process's share, and PROCESSES=16 for the length of a run on that many.
set -euo pipefail
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
root=$(cd "$(dirname "$0")/.." && pwd)
export PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}"

# Two processes, since vLLM cannot be started twice in one.
"${PYTHON:-python}" -m scripts.gpu_check agree "$@" --output_dir "$scratch/agree"
"${PYTHON:-python}" -m scripts.gpu_check speed "$@" --output_dir "$scratch/speed"
