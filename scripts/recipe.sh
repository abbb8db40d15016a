#!/usr/bin/env bash
# The whole published recipe: data, SFT, GRPO, and the scores of both models. Run it again to continue.
#
#   scripts/recipe.sh DIR [FLAGS]                  here, on every GPU
#   NODES=2 scripts/recipe.sh --slurm DIR [FLAGS]  as a chain of SLURM jobs, on NODES nodes of GPUS_PER_NODE (8) GPUs
#
# The hyperparameters are the defaults of sft.py and grpo.py; FLAGS go to both. MODEL replaces the starting model,
# and slurm/data.sh lists the variables for local copies of the data. sbatch reads SBATCH_PARTITION, SBATCH_ACCOUNT.
# Evaluation runs on the GPUs that train, so no job asks for another; --eval_mode sidecar takes one more.
#
# Each GPU needs 80 GB. Before the download of 140 GB, recipe_check.py checks this machine's GPUs, unless GPU_CHECK=0.
# With --slurm they are elsewhere, so check them first: srun --gpus=1 python -m scripts.recipe_check [FLAGS]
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

# submit NAME FLAGS...: submits slurm/NAME.sh as a job, which starts when the job before it has succeeded.
previous_job=''
submit() {
    local name=$1
    shift
    local options=(--nodes=1)
    if [[ $name == sft || $name == grpo ]]; then
        options=(--nodes="${NODES:-1}")
        if [[ -n ${GPUS_PER_NODE:-} ]]; then
            options+=(--gpus-per-node="$GPUS_PER_NODE" --ntasks-per-node="$GPUS_PER_NODE")
            # The launchers ask for all of a node's memory, which would keep its other GPUs from other jobs.
            if [[ $GPUS_PER_NODE -lt 8 ]]; then
                options+=(--mem=$((64 * GPUS_PER_NODE))G)
            fi
        fi
    fi
    if [[ -n $previous_job ]]; then
        options+=(--dependency="afterok:$previous_job" --kill-on-invalid-dep=yes)
    fi
    local reply
    reply=$(sbatch --parsable "${options[@]}" "$root/scripts/slurm/$name.sh" "$@")
    previous_job=${reply%%;*}  # sbatch prints "JOB" or "JOB;CLUSTER"
    echo "$name: job $previous_job"
}

# train_here NAME FLAGS...: runs sft.py or grpo.py on every GPU of this machine, and exits unless it finishes.
train_here() {
    local name=$1
    shift
    local gpus=${GPUS_PER_NODE:-$(nvidia-smi -L 2> /dev/null | wc -l)}
    if [[ $gpus -gt 1 ]]; then
        "$python" -m accelerate.commands.launch "$root/$name.py" --resume "$@"
    else
        # With one process, `accelerate launch` would kill a trainer 5 seconds after Ctrl-C, in the midst of its save.
        "$python" "$root/$name.py" --resume "$@"
    fi
    if [[ ! -d $out/$name/final ]]; then
        echo "$name was stopped; run this again to continue" >&2
        exit 1
    fi
}

# stage NAME FLAGS...: runs a stage now or, with --slurm, submits it.
stage() {
    local name=$1
    shift
    if $slurm; then
        submit "$name" "$@"
    elif [[ $name == sft || $name == grpo ]]; then
        train_here "$name" "$@"
    else
        bash "$root/scripts/slurm/$name.sh" "$@"
    fi
}

# MGrounding's boxes are thousandths, so a fourth decimal would cost 4 tokens a box and always be 0.
# A --box_ flag of the user's wins, and a run that has begun keeps the decimals that it began with.
decimals=()
if [[ " $* " != *' --box_'* && ! -e $out/sft/run.json ]]; then
    decimals=(--box_decimals 3)
fi

rows=$out/data/mgrounding
# The first file chooses best/, so it must not be one of the benchmarks that are reported.
eval_flags=(--eval_data "$rows/val.parquet" "$out"/data/refcoco_first/refcoco{,+,g}_val.jsonl --eval_on_start)
benchmarks=("$out"/data/refcoco/{refcoco{,+}_{val,testA,testB},refcocog_{val,test}}.jsonl "$rows/test.parquet")

if ! $slurm && [[ ${GPU_CHECK:-1} != 0 && ! -f $rows/summary.json ]]; then
    PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} \
        "$python" "$root/scripts/recipe_check.py" ${MODEL:+--model "$MODEL"} "$@"
fi
stage data "$out/data"
stage sft ${MODEL:+--model "$MODEL"} --data "$rows/sft.parquet" --output_dir "$out/sft" "${eval_flags[@]}" \
    ${decimals[@]+"${decimals[@]}"} "$@"
stage grpo --model "$out/sft/best" --data "$rows/grpo.parquet" --output_dir "$out/grpo" "${eval_flags[@]}" "$@"
if [[ ! -f $out/eval/sft/scores.json ]]; then
    stage evaluate --model "$out/sft/best" --data "${benchmarks[@]}" --output_dir "$out/eval/sft"
fi
if [[ ! -f $out/eval/grpo/scores.json ]]; then
    stage evaluate --model "$out/grpo/best" --data "${benchmarks[@]}" --output_dir "$out/eval/grpo" \
        --baseline "$out/eval/sft"
fi
