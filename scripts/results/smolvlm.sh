#!/usr/bin/env bash
# The pretrained SmolVLM-256M-Instruct learns to find white blood cells, on a CPU. Run it again to continue.
#
#   scripts/results/smolvlm.sh OUT_DIR BCCD_DIR
#
# BCCD_DIR is the folder BCCD of github.com/Shenggan/BCCD_Dataset. SFT_FLAGS and GRPO_FLAGS add flags to the trainers.
set -euo pipefail
if [ $# -ne 2 ]; then
  echo "usage: $0 OUT_DIR BCCD_DIR" >&2
  exit 2
fi
out=$1
# shellcheck source=scripts/venv.sh
source "$(dirname "$0")/../venv.sh"
read -ra more_sft <<< "${SFT_FLAGS:-}"
read -ra more_grpo <<< "${GRPO_FLAGS:-}"
export THP_MEM_ALLOC_ENABLE=1

# stage MARK SCRIPT FLAGS: run the script, unless it has left $out/MARK.
stage() {
  [ -e "$out/$1" ] || "$PYTHON" "$ROOT/$2" "${@:3}"
  [ -e "$out/$1" ] # a trainer that a signal stopped exits with 0
}

# What a CPU can afford: 64-pixel photos, which make one image token, and one digit a coordinate.
model=HuggingFaceTB/SmolVLM-256M-Instruct
common=(--max_image_tokens 1 --box_decimals 1 --max_completion_length 64 --precision fp32 --rollout transformers)
train=("${common[@]}" --resume --save_steps 100 --save_total_limit 1 --freeze embeddings --adam_beta2 0.95)
score=("${common[@]}" --data "$out/data/test.parquet")

stage data/summary.json prepare_data.py --source voc --input "$2" --labels WBC --augment turns --no-format_hint \
  --question_first --output "$out/data"
# First the language model learns to read a box from the frozen tower, on drawings of one shape. Trained on the photos at
# once, the tower learns to give them all the same features, and the loss stays at the labels' prior.
stage shapes/summary.json prepare_data.py --source synthetic --tasks single --labels "blue circle" --num_scenes 1280 \
  --shares 100 0 0 --no-format_hint --question_first --output "$out/shapes"
stage warm/final sft.py "${train[@]}" --model "$model" --data "$out/shapes/sft.parquet" --output_dir "$out/warm" \
  --max_steps 280 --batch_size 8 --learning_rate 3e-4 --lr_scheduler_type constant --warmup_ratio 0.016 --freeze vision embeddings
stage sft/final sft.py "${train[@]}" --model "$out/warm/final" --data "$out/data/sft.parquet" --output_dir "$out/sft" \
  --max_steps 140 --batch_size 8 --learning_rate 1.5e-4 --vision_lr_scale 0.1 ${more_sft[@]+"${more_sft[@]}"}
stage grpo/final grpo.py "${train[@]}" --model "$out/sft/final" --data "$out/data/grpo.parquet" --output_dir "$out/grpo" \
  --max_steps 10 --prompts_per_step 4 --num_generations 4 --learning_rate 3e-6 ${more_grpo[@]+"${more_grpo[@]}"}

stage eval-start/scores.json evaluate.py "${score[@]}" --model "$model" --output_dir "$out/eval-start"
stage eval-sft/scores.json evaluate.py "${score[@]}" --model "$out/sft/final" --output_dir "$out/eval-sft"
stage eval-grpo/scores.json evaluate.py "${score[@]}" --model "$out/grpo/final" --output_dir "$out/eval-grpo" \
  --baseline "$out/eval-sft"
"$PYTHON" "$ROOT/scripts/summary.py" "$out"
