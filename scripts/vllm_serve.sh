#!/usr/bin/env bash
# Starts a stock vLLM server for `grpo.py --rollout vllm-server`. Further arguments go to vLLM, and win over ours.
#
#   CUDA_VISIBLE_DEVICES=7 scripts/vllm_serve.sh runs/sft/final [--port 8001] [--tensor-parallel-size 2] ...
#
# Whoever reaches the port can replace the weights and call the workers' methods, so it listens on loopback.
# Pass --host only on a network that you trust.
set -euo pipefail

if [[ $# -eq 0 || $1 == -* ]]; then
    echo "usage: $0 MODEL [flags of vllm serve]" >&2
    exit 2
fi

export VLLM_SERVER_DEV_MODE=1  # turns on the routes that reload weights and reset the caches
exec "${VLLM:-vllm}" serve "$1" --host 127.0.0.1 --enable-scale-out --logprobs-mode raw_logprobs \
    --generation-config vllm "${@:2}"
