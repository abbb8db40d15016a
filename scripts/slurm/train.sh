#!/usr/bin/env bash
# The body of sft.sh and grpo.sh: train.sh {sft,grpo} FLAGS, inside a SLURM job.
#
# srun starts the training processes itself. Under `accelerate launch` or torchrun they would never see SIGUSR1.
set -euo pipefail

stage=$1
shift
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
job=${SLURM_JOB_ID:?submit this launcher with sbatch}

# Find --output_dir among the flags, in either of its spellings.
output_dir=''
previous_word=''
for word in "$@"; do
    if [[ $previous_word == --output_dir ]]; then
        output_dir=$word
    fi
    if [[ $word == --output_dir=* ]]; then
        output_dir=${word#*=}
    fi
    previous_word=$word
done
: "${output_dir:?give --output_dir DIR}"

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR
export MASTER_PORT=${MASTER_PORT:-$((20000 + job % 10000))}  # so that two jobs on a node differ
export PYTHONUNBUFFERED=1
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-${SLURM_CPUS_PER_TASK:-1}}

# The time-limit warning comes to this shell alone; scancel passes it to every task, on every node.
trap 'echo "the time limit is near: asking the trainer to save"; scancel --signal=USR1 "$job" || true' USR1
# SIGTERM reaches the tasks by itself. The job must stay alive while they save.
trap : TERM

# Each task turns SLURM's variables into those that torch.distributed reads, and then becomes the trainer.
# shellcheck disable=SC2016  # the task expands these, and not this shell
start_task='export RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS
export LOCAL_WORLD_SIZE=$(((SLURM_NTASKS + SLURM_NNODES - 1) / SLURM_NNODES))
exec "$@"'

# Prints when run.json was last written, or nothing if there is none.
record_time() {
    stat -c %y "$output_dir/run.json" 2> /dev/null || true
}

record_time_before=$(record_time)
srun --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    bash -c "$start_task" task "${PYTHON:-python}" "$root/$stage.py" --resume "$@" &
srun_pid=$!
while kill -0 "$srun_pid" 2>/dev/null; do  # a trapped signal ends `wait` early
    wait "$srun_pid" || true
done
wait "$srun_pid"  # if the trainer failed, this ends the job with its exit status

# Succeeds if the run is finished. A final/ alone does not prove that, since a finished run may be made longer.
# A trainer with steps left rewrites run.json as it starts: so either it did not, or final/ must be the newer one.
is_finished() {
    local final=$output_dir/final/state.json
    if [[ ! -e $final ]]; then
        return 1
    fi
    [[ $(record_time) == "$record_time_before" || $final -nt $output_dir/run.json ]]
}

if is_finished; then
    exit 0
fi
if [[ $(squeue --noheader --jobs="$job" --format=%T) == RUNNING ]]; then  # not cancelled, nor requeued already
    echo "saved, and not finished: requeueing job $job"
    scontrol requeue "$job"
fi
exit 1  # jobs that depend on this one must not start
