#!/usr/bin/env bash
# Checks on one GPU, in minutes, what a long run on many will rely on. It installs nothing, and runs on a CPU too.
#
#   scripts/gpu_check.sh
#
# checks the machine on random models, in at most 8 minutes and with no network. It writes gpu_check.json and
# profile.txt into $OUT (default: runs/gpu-check). With grpo.py's flags, less --output_dir, it checks that run instead:
#
#   scripts/gpu_check.sh --model runs/sft/final --data data/mgrounding/grpo.parquet --prompts_per_step 2
#
# Give --prompts_per_step one process's share, and PROCESSES=16 for the length of a run on that many.
set -euo pipefail
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
root=$(cd "$(dirname "$0")/.." && pwd)
export PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}"

if [[ $# -eq 0 ]]; then
    HF_HUB_OFFLINE=1 "${PYTHON:-python}" -m scripts.gpu_report "${OUT:-runs/gpu-check}"
    exit
fi

# The two parts run in separate processes, since vLLM cannot be started twice in one.
"${PYTHON:-python}" -m scripts.gpu_check agree "$@" --output_dir "$scratch/agree"
"${PYTHON:-python}" -m scripts.gpu_check speed "$@" --output_dir "$scratch/speed"
