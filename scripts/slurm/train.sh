#!/usr/bin/env bash
# The body of sft.sh and grpo.sh: train.sh {sft,grpo} FLAGS, inside a SLURM job.
#
# srun starts the training processes itself. Under `accelerate launch` or torchrun they would never see SIGUSR1.
set -euo pipefail

stage=$1
shift
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
job=${SLURM_JOB_ID:?submit this launcher with sbatch}

output_dir='' previous=''
for word in "$@"; do
    if [[ $previous == --output_dir ]]; then output_dir=$word; fi
    if [[ $word == --output_dir=* ]]; then output_dir=${word#*=}; fi
    previous=$word
done
: "${output_dir:?give --output_dir DIR}"

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-$((20000 + job % 10000))} PYTHONUNBUFFERED=1
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-${SLURM_CPUS_PER_TASK:-1}}

# The time-limit warning comes to this shell alone; scancel passes it to every task, on every node.
trap 'echo "the time limit is near: asking the trainer to save"; scancel --signal=USR1 "$job" || true' USR1
# SIGTERM reaches the tasks by itself. The job must stay alive while they save.
trap : TERM

# shellcheck disable=SC2016  # each task expands these for itself
task='export RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS
export LOCAL_WORLD_SIZE=$(((SLURM_NTASKS + SLURM_NNODES - 1) / SLURM_NNODES))
exec "$@"'
record_time() { stat -c %y "$output_dir/run.json" 2> /dev/null || true; }
before=$(record_time)
srun --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    bash -c "$task" task "${PYTHON:-python}" "$root/$stage.py" --resume "$@" &
step=$!
while kill -0 "$step" 2>/dev/null; do  # a trapped signal ends `wait` early
    wait "$step" || true
done
wait "$step"  # its exit status

# A run with steps left rewrites run.json as it starts, so an older final/ is that of a run which is being made longer.
final=$output_dir/final/state.json
if [[ -e $final && ($(record_time) == "$before" || $final -nt $output_dir/run.json) ]]; then
    exit 0
fi
if [[ $(squeue --noheader --jobs="$job" --format=%T) == RUNNING ]]; then  # not cancelled, nor requeued already
    echo "saved, and not finished: requeueing job $job"
    scontrol requeue "$job"
fi
exit 1  # jobs that depend on this one must not start
