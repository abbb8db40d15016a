#!/usr/bin/env bash
# Data, SFT, GRPO and evaluation of a 1M-parameter LFM2-VL on a CPU, in a few minutes. Nothing is downloaded but packages.
#
#   scripts/quickstart.sh [OUT_DIR [prepare_data.py flags...]]
#   scripts/quickstart.sh runs/cells --source voc --input BCCD --labels WBC
#
# --seed N seeds the data, the model and the samples. ROLLOUT=vllm samples from vLLM.
# SFT_FLAGS and GRPO_FLAGS add flags to the two trainers. PYTHON names a ready environment, in place of .venv.
# INSTALLED=1 runs the nanoground that is installed there, in place of this checkout's scripts.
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

source=synthetic seed=0
words=" ${data_flags[*]:-} "
[[ $words =~ .*\ --source[\ =]([a-z]+) ]] && source=${BASH_REMATCH[1]}
[[ $words =~ .*\ --seed[\ =]([0-9]+) ]] && seed=${BASH_REMATCH[1]}

# So small a model gains nothing from threads; a second core prepares the images.
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
stage() {
  printf '\n== %s\n' "$1"
  if [ -n "${INSTALLED:-}" ]; then "$PYTHON" -P -m nanoground "${1%.py}" "${@:2}"; else "$PYTHON" "$ROOT/$1" "${@:2}"; fi
}

# The validation rows choose each stage's best step, and --min_score; the test rows are only scored.
split=(--val_share 0.1 --shares 90 0 10)
[ "$source" != synthetic ] || split=(--val_share 0.03 --num_scenes 4000 --tasks refer --colours red green blue --shapes square)
stage prepare_data.py --source synthetic --no-format_hint --question_first --val_as_test "${split[@]}" \
  ${data_flags[@]+"${data_flags[@]}"} --output "$out/data"
rows() { "$PYTHON" -c 'import json, sys; print(json.load(sys.stdin.buffer)["splits"].get(sys.argv[1], {}).get("rows", 0))' "$1" < "$out/data/summary.json"; }
if [ "$(rows val)" = 0 ] || [ "$(rows test)" = 0 ]; then
  echo "error: too few photos could be held out for both validation and test; add other scenes" >&2
  exit 1
fi

common=(--seed "$seed" --precision fp32)
if [ "$source" = synthetic ]; then
  common+=(--max_completion_length 64)
  # SFT stops early and without decay, on purpose: trained to its limit, the model would leave GRPO little to show.
  sft=(--max_steps 700 --eval_steps 350 --learning_rate 1e-3 --lr_scheduler_type constant)
  grpo=(--max_steps 200 --eval_steps 100 --learning_rate 1.5e-4)
else
  # Without augmentation and strong weight decay, the model learns a few hundred photos by heart.
  augment=(--image_transforms crop flip --image_transforms_strength 0.3)
  sft=(--max_steps $(($(rows sft) < 1000 ? 3000 : 4000)) --eval_steps 500 --learning_rate 2e-3 --weight_decay 1 "${augment[@]}")
  sft+=(--min_image_tokens 12)  # a crop of a 4:3 photo is then scaled once, not twice
  grpo=(--max_steps 40 --eval_steps 40 --learning_rate 3e-5 --beta 0 "${augment[@]}")
fi
if [ "$(rows grpo)" = 0 ]; then grpo_rows=sft; else grpo_rows=grpo; fi
read -ra more_sft <<< "${SFT_FLAGS:-}"
read -ra more_grpo <<< "${GRPO_FLAGS:-}"

stage sft.py "${common[@]}" --model random:lfm2-vl-tiny --data "$out/data/sft.parquet" --output_dir "$out/sft" \
  --eval_data "$out/data/val.parquet" --box_decimals 2 --batch_size 16 --adam_beta2 0.95 "${sft[@]}" ${more_sft[@]+"${more_sft[@]}"}

stage grpo.py "${common[@]}" --model "$out/sft/best" --data "$out/data/$grpo_rows.parquet" --output_dir "$out/grpo" \
  --eval_data "$out/data/val.parquet" --rollout "${ROLLOUT:-transformers}" --prompts_per_step 8 --num_generations 8 \
  "${grpo[@]}" ${more_grpo[@]+"${more_grpo[@]}"}

score=("${common[@]}" --rollout transformers --data "$out"/data/{val,test}.parquet)
stage evaluate.py "${score[@]}" --model random:lfm2-vl-tiny --output_dir "$out/eval-start"
stage evaluate.py "${score[@]}" --model "$out/sft/best" --output_dir "$out/eval-sft" --baseline "$out/eval-start"
stage evaluate.py "${score[@]}" --model "$out/grpo/best" --output_dir "$out/eval-grpo" --baseline "$out/eval-sft"

PYTHONPATH=$ROOT${PYTHONPATH:+:$PYTHONPATH} "$PYTHON" "$ROOT/scripts/summary.py" "$out"
