#!/usr/bin/env bash
# Data, SFT, GRPO and evaluation of a 1M-parameter LFM2-VL on a CPU, in a few minutes. Nothing is downloaded but packages.
#
#   scripts/quickstart.sh [OUT_DIR [prepare_data.py flags...]]
#   scripts/quickstart.sh runs/cells --source voc --input BCCD --labels WBC
#
# It prints a line for each stage, and then a table of test scores. The stages' own output goes to OUT_DIR/logs.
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

logs=$out/logs
mkdir -p "$logs"
echo "Each stage writes its progress and its full output to a file in $logs"

# launch NAME SCRIPT FLAGS...: replaces this shell by one of the root scripts, whose output goes to NAME.log.
launch() {
  local log=$logs/$1.log
  local script=$2
  shift 2
  export PYTHONUNBUFFERED=1  # so that `tail -f` shows the progress
  if [ -n "${INSTALLED:-}" ]; then
    exec "$PYTHON" -P -m nanoground "${script%.py}" "$@" > "$log" 2>&1
  fi
  exec "$PYTHON" "$ROOT/$script" "$@" > "$log" 2>&1
}

# fail NAME: shows the end of that stage's log, which holds its error, and exits.
fail() {
  echo "error: the stage $1 failed. This is the end of $logs/$1.log:" >&2
  tail -n 20 "$logs/$1.log" >&2
  exit 1
}

# stage TITLE NAME SCRIPT FLAGS...: runs a script, and prints a line with its log and its time, and then its warnings.
stage() {
  local title=$1
  local name=$2
  local started=$SECONDS
  shift
  printf '%-50s %-14s' "$title" "$name.log"
  if ! (launch "$@"); then
    echo
    fail "$name"
  fi
  printf '%5d s\n' $((SECONDS - started))
  grep '^warning: ' "$logs/$name.log" >&2 || true
}

# in_background TITLE NAME SCRIPT FLAGS...: starts a script beside the next stage. `wait_for_background` awaits it.
background_names=()
background_ids=()
in_background() {
  printf '%-50s %-14s   in the background\n' "$1" "$2.log"
  background_names+=("$2")
  shift
  launch "$@" &
  background_ids+=($!)
}

wait_for_background() {
  local index
  for index in "${!background_ids[@]}"; do
    wait "${background_ids[index]}" || fail "${background_names[index]}"
  done
  background_names=()
  background_ids=()
}

# After an error or Ctrl-C, no evaluation is left running.
trap 'jobs -pr | xargs kill 2> /dev/null || true' EXIT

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
  # A scene shows two or three of the three squares, and all three are asked for.
  source_flags=(--num_scenes 4000 --tasks refer --negatives 1 --colours red green blue --shapes square)
  source_flags+=(--shares 78 16 6 --val_share 0.03)
else
  source_flags=(--val_share 0.1 --shares 90 0 10)
fi
stage "Preparing the questions" data \
  prepare_data.py --source synthetic --no-format_hint --question_first --val_as_test "${source_flags[@]}" \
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
  sft_flags=(--max_steps 550 --eval_steps 550 --no-eval_on_start --learning_rate 1e-3 --lr_scheduler_type constant)
  grpo_flags=(--max_steps 160 --eval_steps 80 --learning_rate 1.5e-4)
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

# 3. SFT, from random weights. A model is scored on the second core while the next one trains.
eval_flags=("${common_flags[@]}" --rollout transformers)
in_background "Scoring the untrained model" eval-start \
  evaluate.py "${eval_flags[@]}" --model random:lfm2-vl-tiny --data "$out/data/test.parquet" \
  --output_dir "$out/eval-start"
stage "SFT: learning from the right answers" sft \
  sft.py "${common_flags[@]}" --model random:lfm2-vl-tiny --data "$out/data/sft.parquet" --output_dir "$out/sft" \
  --eval_data "$out/data/val.parquet" --box_decimals 2 --batch_size 16 --adam_beta2 0.95 \
  "${sft_flags[@]}" ${user_sft_flags[@]+"${user_sft_flags[@]}"}
wait_for_background

# 4. GRPO, from SFT's best step.
in_background "Scoring SFT" eval-sft \
  evaluate.py "${eval_flags[@]}" --model "$out/sft/best" --data "$out"/data/{val,test}.parquet \
  --output_dir "$out/eval-sft"
stage "GRPO: learning from the reward of its own answers" grpo \
  grpo.py "${common_flags[@]}" --model "$out/sft/best" --data "$grpo_rows" --output_dir "$out/grpo" \
  --eval_data "$out/data/val.parquet" --rollout "${ROLLOUT:-transformers}" --prompts_per_step 8 --num_generations 8 \
  "${grpo_flags[@]}" ${user_grpo_flags[@]+"${user_grpo_flags[@]}"}
wait_for_background

# 5. The two ways to improve on SFT, each compared with it row by row.
in_background "Scoring SFT with a vote of 8 samples" eval-vote \
  evaluate.py "${eval_flags[@]}" --model "$out/sft/best" --samples 8 --data "$out/data/test.parquet" \
  --output_dir "$out/eval-vote" --baseline "$out/eval-sft"
stage "Scoring GRPO" eval-grpo \
  evaluate.py "${eval_flags[@]}" --model "$out/grpo/best" --data "$out"/data/{val,test}.parquet \
  --output_dir "$out/eval-grpo" --baseline "$out/eval-sft"
wait_for_background

PYTHONPATH=$ROOT${PYTHONPATH:+:$PYTHONPATH} "$PYTHON" "$ROOT/scripts/summary.py" "$out"
