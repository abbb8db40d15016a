#!/usr/bin/env bash
# GRPO on CLEVR counting: Qwen2.5-VL-3B with QLoRA, sized for one 16 GB GPU. Run it again to continue.
#
#   scripts/clevr_counting.sh DIR [flags of grpo.py]
#
# MODEL replaces the model, and DATA the data set: a hub name, a folder or a file. ROWS is how many are read.
set -euo pipefail

# shellcheck source=scripts/example.sh
source "$(dirname "$0")/example.sh"

if [[ ! -f $out/data/summary.json ]]; then
    "$python" "$root/prepare_data.py" --source qa --input "${DATA:-leonardPKU/clevr_cogen_a_train}" \
        --limit "${ROWS:-4000}" --shares 0 95 5 --val_share 0.05 --output "$out/data"
fi

# The rollouts come from transformers: vLLM would hold a second, full-size copy of the model.
exec "$python" "$root/grpo.py" --resume \
    --model "${MODEL:-Qwen/Qwen2.5-VL-3B-Instruct}" --data "$out/data/grpo.parquet" --output_dir "$out/run" \
    --system_prompt "Reason step by step inside <think></think>, then give only the number inside <answer></answer>." \
    --reward tag_format:0.5 exact_match:1.0 --prompts_per_step 4 --num_generations 8 --learning_rate 1e-5 \
    --load_in_4bit --lora_rank 16 --gradient_checkpointing --max_image_tokens 256 --max_tokens_per_batch 2048 \
    --rollout transformers --rollout_batch_size 32 \
    --eval_data "$out"/data/{val,test}.parquet --eval_on_start --eval_steps 100 --save_steps 100 "$@"
