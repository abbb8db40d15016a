#!/usr/bin/env bash
# The whole published recipe: data, SFT, GRPO, and the scores of both models. Run it again to continue.
#
#   scripts/recipe.sh DIR [FLAGS]                  here, on every GPU
#   NODES=2 scripts/recipe.sh --slurm DIR [FLAGS]  as a chain of SLURM jobs, on NODES nodes of GPUS_PER_NODE (8) GPUs
#
# The hyperparameters are the defaults of sft.py and grpo.py; FLAGS go to both. MODEL replaces the starting model,
# and slurm/data.sh lists the variables for local copies of the data. sbatch reads SBATCH_PARTITION, SBATCH_ACCOUNT.
# Evaluation runs on the GPUs that train, so no job asks for another; --eval_mode sidecar takes one more.
set -euo pipefail

slurm=false
if [[ ${1:-} == --slurm ]]; then
    slurm=true
    shift
fi
# shellcheck source=scripts/example.sh
source "$(dirname "$0")/example.sh"
export NANOGROUND_DIR=$root
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-600}  # time to save after a signal

# stage NAME ARGS: run it now, or submit it to start when the stage before it has succeeded.
job=''
stage() {
    local launcher=$NANOGROUND_DIR/scripts/slurm/$1.sh resources=(--nodes=1)
    if [[ $1 == sft || $1 == grpo ]]; then
        resources=(--nodes="${NODES:-1}")
        if [[ -n ${GPUS_PER_NODE:-} ]]; then
            resources+=(--gpus-per-node="$GPUS_PER_NODE" --ntasks-per-node="$GPUS_PER_NODE")
            # The launchers ask for all of a node's memory, which would keep its other GPUs from other jobs.
            if [[ $GPUS_PER_NODE -lt 8 ]]; then resources+=(--mem=$((64 * GPUS_PER_NODE))G); fi
        fi
    fi
    if $slurm; then
        job=$(sbatch --parsable "${resources[@]}" ${job:+--dependency="afterok:$job" --kill-on-invalid-dep=yes} \
            "$launcher" "${@:2}")
        job=${job%%;*}
        echo "$1: job $job"
    elif [[ $1 == sft || $1 == grpo ]]; then
        # With one process, `accelerate launch` would kill a trainer 5 seconds after Ctrl-C, in the midst of its save.
        local launch=(-m accelerate.commands.launch)
        if [[ ${GPUS_PER_NODE:-$(nvidia-smi -L 2> /dev/null | wc -l)} -le 1 ]]; then launch=(); fi
        "$python" ${launch[@]+"${launch[@]}"} "$NANOGROUND_DIR/$1.py" --resume "${@:2}"
        if [[ ! -d $out/$1/final ]]; then
            echo "$1 was stopped; run this again to continue" >&2
            exit 1
        fi
    else
        bash "$launcher" "${@:2}"
    fi
}

# MGrounding's boxes are thousandths, so a fourth decimal would cost 4 tokens a box and always be 0.
# A run that has begun keeps its own.
decimals=()
[[ " $* " == *' --box_'* || -e $out/sft/run.json ]] || decimals=(--box_decimals 3)

rows=$out/data/mgrounding
# The first file chooses best/, so it is none of those that are reported.
watch=(--eval_data "$rows/val.parquet" "$out"/data/refcoco_first/refcoco{,+,g}_val.jsonl --eval_on_start)
benchmarks=("$out"/data/refcoco/{refcoco{,+}_{val,testA,testB},refcocog_{val,test}}.jsonl "$rows/test.parquet")

stage data "$out/data"
stage sft ${MODEL:+--model "$MODEL"} --data "$rows/sft.parquet" --output_dir "$out/sft" "${watch[@]}" \
    ${decimals[@]+"${decimals[@]}"} "$@"
stage grpo --model "$out/sft/best" --data "$rows/grpo.parquet" --output_dir "$out/grpo" "${watch[@]}" "$@"
if [[ ! -f $out/eval/sft/scores.json ]]; then
    stage evaluate --model "$out/sft/best" --data "${benchmarks[@]}" --output_dir "$out/eval/sft"
fi
if [[ ! -f $out/eval/grpo/scores.json ]]; then
    stage evaluate --model "$out/grpo/best" --data "${benchmarks[@]}" --output_dir "$out/eval/grpo" \
        --baseline "$out/eval/sft"
fi
