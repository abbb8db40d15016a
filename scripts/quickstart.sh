#!/usr/bin/env bash
# Data, SFT, GRPO and evaluation of a 1M-parameter LFM2-VL on a CPU, in a few minutes. Nothing is downloaded but packages.
#
#   scripts/quickstart.sh [OUT_DIR [prepare_data.py flags...]]
#   scripts/quickstart.sh runs/cells --source voc --input BCCD --labels WBC
#
# --seed N seeds the data, the model and the samples. ROLLOUT=vllm samples from vLLM.
# SFT_FLAGS and GRPO_FLAGS add flags to the two trainers. PYTHON names a ready environment, in place of .venv.
# INSTALLED=1 runs the nanoground that is installed there, in place of this checkout's scripts.
#
# Below, ${list[@]+"${list[@]}"} is "${list[@]}" for a list that may be empty, which macOS's bash would call unset.
set -euo pipefail
out=${1:-runs/quickstart}
data_flags=("${@:2}")
if [[ $out == -* ]]; then
  echo "usage: $0 [OUT_DIR [prepare_data.py flags...]]" >&2
  exit 2
fi
if [ -n "$(ls -A "$out" 2> /dev/null)" ]; then
  echo "error: $out is not empty, and nothing is overwritten; name a new folder" >&2
  exit 1
fi
NEEDS=imagehash
# shellcheck source=scripts/venv.sh
source "$(dirname "$0")/venv.sh"

# So small a model gains nothing from threads; a second core prepares the images.
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}

# stage SCRIPT FLAGS...: prints a heading, and runs one of the root scripts.
stage() {
  local script=$1
  shift
  printf '\n== %s\n' "$script"
  if [ -n "${INSTALLED:-}" ]; then
    "$PYTHON" -P -m nanoground "${script%.py}" "$@"
  else
    "$PYTHON" "$ROOT/$script" "$@"
  fi
}

# count_rows SPLIT: prints how many rows prepare_data.py wrote for that split.
count_rows() {
  "$PYTHON" -c '
import json, sys
splits = json.load(sys.stdin.buffer)["splits"]
print(splits.get(sys.argv[1], {}).get("rows", 0))' "$1" < "$out/data/summary.json"
}

# The later stages depend on two of prepare_data.py's flags. As in argparse, the last value given counts.
data_source=synthetic
seed=0
given=" ${data_flags[*]:-} "
if [[ $given =~ .*\ --source[\ =]([a-z]+) ]]; then
  data_source=${BASH_REMATCH[1]}
fi
if [[ $given =~ .*\ --seed[\ =]([0-9]+) ]]; then
  seed=${BASH_REMATCH[1]}
fi

# 1. The data. The validation rows choose each stage's best step, and --min_score; the test rows are only scored.
if [ "$data_source" = synthetic ]; then
  source_flags=(--val_share 0.03 --num_scenes 4000 --tasks refer --colours red green blue --shapes square)
else
  source_flags=(--val_share 0.1 --shares 90 0 10)
fi
stage prepare_data.py --source synthetic --no-format_hint --question_first --val_as_test "${source_flags[@]}" \
  ${data_flags[@]+"${data_flags[@]}"} --output "$out/data"
if [ "$(count_rows val)" = 0 ] || [ "$(count_rows test)" = 0 ]; then
  echo "error: too few photos could be held out for both validation and test; add other scenes" >&2
  exit 1
fi

# 2. The hyperparameters, which differ between drawn scenes and real photos.
common_flags=(--seed "$seed" --precision fp32)
if [ "$data_source" = synthetic ]; then
  common_flags+=(--max_completion_length 64)
  # SFT stops early and without decay, on purpose: trained to its limit, the model would leave GRPO little to show.
  sft_flags=(--max_steps 700 --eval_steps 350 --learning_rate 1e-3 --lr_scheduler_type constant)
  grpo_flags=(--max_steps 200 --eval_steps 100 --learning_rate 1.5e-4)
else
  sft_steps=4000
  if [ "$(count_rows sft)" -lt 1000 ]; then
    sft_steps=3000
  fi
  # Without augmentation and strong weight decay, the model learns a few hundred photos by heart.
  augmentation=(--image_transforms crop flip --image_transforms_strength 0.3)
  sft_flags=(--max_steps "$sft_steps" --eval_steps 500 --learning_rate 2e-3 --weight_decay 1 "${augmentation[@]}")
  sft_flags+=(--min_image_tokens 12)  # a crop of a 4:3 photo is then scaled once, not twice
  grpo_flags=(--max_steps 40 --eval_steps 40 --learning_rate 3e-5 --beta 0 "${augmentation[@]}")
fi
grpo_rows=$out/data/grpo.parquet
if [ "$(count_rows grpo)" = 0 ]; then
  grpo_rows=$out/data/sft.parquet
fi
read -ra user_sft_flags <<< "${SFT_FLAGS:-}"
read -ra user_grpo_flags <<< "${GRPO_FLAGS:-}"

# 3. SFT, and then GRPO from its best step.
stage sft.py "${common_flags[@]}" --model random:lfm2-vl-tiny --data "$out/data/sft.parquet" --output_dir "$out/sft" \
  --eval_data "$out/data/val.parquet" --box_decimals 2 --batch_size 16 --adam_beta2 0.95 \
  "${sft_flags[@]}" ${user_sft_flags[@]+"${user_sft_flags[@]}"}

stage grpo.py "${common_flags[@]}" --model "$out/sft/best" --data "$grpo_rows" --output_dir "$out/grpo" \
  --eval_data "$out/data/val.parquet" --rollout "${ROLLOUT:-transformers}" --prompts_per_step 8 --num_generations 8 \
  "${grpo_flags[@]}" ${user_grpo_flags[@]+"${user_grpo_flags[@]}"}

# 4. The scores of the three models, each beside the one before it.
eval_flags=("${common_flags[@]}" --rollout transformers --data "$out"/data/{val,test}.parquet)
stage evaluate.py "${eval_flags[@]}" --model random:lfm2-vl-tiny --output_dir "$out/eval-start"
stage evaluate.py "${eval_flags[@]}" --model "$out/sft/best" --output_dir "$out/eval-sft" --baseline "$out/eval-start"
stage evaluate.py "${eval_flags[@]}" --model "$out/grpo/best" --output_dir "$out/eval-grpo" --baseline "$out/eval-sft"

PYTHONPATH=$ROOT${PYTHONPATH:+:$PYTHONPATH} "$PYTHON" "$ROOT/scripts/summary.py" "$out"
