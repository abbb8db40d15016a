#!/usr/bin/env bash
# GRPO from a reward alone: SmolVLM-256M learns to count circles, with LoRA, even on one CPU core. Run it again to continue.
#
#   scripts/smolvlm_counting.sh DIR [flags of grpo.py]
#
# MODEL replaces the model. SCENES is how many are drawn; 30% of them are held out.
set -euo pipefail

# shellcheck source=scripts/example.sh
source "$(dirname "$0")/example.sh"

# stage LAST_FILE SCRIPT FLAGS...: runs the script, unless the last file that it writes is there already.
stage() {
    local last_file=$out/$1
    local script=$root/$2
    shift 2
    if [[ ! -e $last_file ]]; then
        "$python" "$script" "$@"
    fi
    if [[ ! -e $last_file ]]; then  # a trainer that a signal stops exits with 0
        exit 1
    fi
}

# With 16 image tokens the model sees all 256 pixels of a side. With 4 the model gives every scene the same answer.
start_model=(--model "${MODEL:-HuggingFaceTB/SmolVLM-256M-Instruct}" --max_image_tokens 16)
rewards=(--reward exact_match "$root/examples/counting.py::lenient" "$root/examples/counting.py::form:0")
eval_flags=(--data "$out/data/test.parquet" "${rewards[@]}" --max_completion_length 16 --rollout transformers)

stage data/summary.json prepare_data.py --source synthetic --tasks count --shapes circle --image_size 256 \
    --num_scenes "${SCENES:-400}" --shares 0 70 30 --output "$out/data"
# An answer that runs on is cut, and stays in the loss: it is what the model must unlearn.
stage run/final grpo.py "${start_model[@]}" --data "$out/data/grpo.parquet" --output_dir "$out/run" --resume \
    "${rewards[@]}" --lora_rank 16 --learning_rate 2e-4 --beta 0 --max_steps 32 --prompts_per_step 8 --num_generations 8 \
    --max_completion_length 8 --no-mask_truncated_completions --log_completions_steps 4 "$@"
stage before/scores.json evaluate.py "${start_model[@]}" "${eval_flags[@]}" --output_dir "$out/before"
stage after/scores.json evaluate.py --model "$out/run/final" "${eval_flags[@]}" \
    --output_dir "$out/after" --baseline "$out/before"
