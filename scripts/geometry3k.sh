#!/usr/bin/env bash
# GRPO on Geometry3k: Qwen2.5-VL-7B learns to reason in tags, sharded over a node's GPUs. Run it again to continue.
#
#   scripts/geometry3k.sh DIR [flags of grpo.py]
#
# MODEL replaces the model, and DATA the data set: a hub name or a folder, with a train and a test split.
set -euo pipefail

# shellcheck source=scripts/example.sh
source "$(dirname "$0")/example.sh"
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-600}  # time to save after SIGTERM

prepare=("$python" "$root/prepare_data.py" --source qa --input "${DATA:-hiyouga/geometry3k}")
if [[ ! -f $out/test/summary.json ]]; then
    "${prepare[@]}" --split test --shares 0 0 1 --output "$out/test"
fi
if [[ ! -f $out/train/summary.json ]]; then
    "${prepare[@]}" --split train --shares 0 1 0 --val_share 0.05 --exclude "$out/test/test.parquet" --output "$out/train"
fi

# The first file of --eval_data chooses best/.
exec "$python" -m accelerate.commands.launch "$root/grpo.py" --resume \
    --model "${MODEL:-Qwen/Qwen2.5-VL-7B-Instruct}" --data "$out/train/grpo.parquet" --output_dir "$out/run" \
    --system_prompt "Reason step by step inside <think></think>, then give only the result inside <answer></answer>." \
    --reward tag_format:0.1 math:0.9 --num_generations 5 --beta 0.01 \
    --prompts_per_step 128 --epochs 15 --max_completion_length 2048 --max_image_tokens 1280 \
    --fsdp --gradient_checkpointing --vllm_gpu_memory_utilization 0.4 \
    --eval_data "$out/train/val.parquet" "$out/test/test.parquet" --eval_on_start --eval_steps 20 --save_steps 20 "$@"
