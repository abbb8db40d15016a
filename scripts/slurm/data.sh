#!/usr/bin/env bash
#SBATCH --job-name=nanoground-data
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=16
#SBATCH --mem=64G
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#
# Prepares the published recipe's data under DIR. Further flags go to prepare_data.py. It also runs without SLURM.
#
#   sbatch scripts/slurm/data.sh DIR [--download_dir /scratch/downloads] ...
#
#   DIR/refcoco/        the eight benchmark splits, with every expression
#   DIR/refcoco_first/  the same with each object's first expression, for evaluation during training
#   DIR/mgrounding/     sft, grpo, val and test rows, less those on the benchmarks' photos
#
# Local copies: MGROUNDING; REFCOCO, a folder with refcoco/, refcocoplus/ and refcocog/; COCO_IMAGES, for train2014.
# Submit from the repository, or export NANOGROUND_DIR. PYTHON names the interpreter.
set -euo pipefail

if [[ $# -eq 0 || $1 == -* ]]; then
    echo "usage: data.sh DIR [flags of prepare_data.py]" >&2
    exit 2
fi
data=$1
shift

# prepare NAME SCRIPT FLAGS...: makes $data/NAME with that script, unless the folder is finished.
# A mark beside the folder says that this launcher began it. Only then is what a killed job left there removed.
prepare() {
    local folder=$data/$1
    local mark=$data/.preparing-$1
    local script=${NANOGROUND_DIR:-.}/$2
    shift 2
    if [[ ! -f $folder/summary.json ]]; then
        if [[ -f $mark ]]; then
            rm -rf -- "$folder"
        fi
        if [[ ! -e $folder ]]; then
            touch -- "$mark"
        fi
        if ! "${PYTHON:-python}" "$script" --output "$folder" "$@"; then
            if [[ ! -e $folder ]]; then  # the script has cleaned up after itself
                rm -f -- "$mark"
            fi
            exit 1
        fi
    fi
    rm -f -- "$mark"
}

mkdir -p -- "$data"
refcoco_flags=(--source refcoco --input "${REFCOCO:-jxu124}"/refcoco{,plus,g})
if [[ -n ${COCO_IMAGES:-} ]]; then
    refcoco_flags+=(--images "$COCO_IMAGES")
fi
prepare refcoco prepare_evals.py "${refcoco_flags[@]}"
prepare refcoco_first prepare_evals.py "${refcoco_flags[@]}" --first_expression
prepare mgrounding prepare_data.py --source mgrounding ${MGROUNDING:+--input "$MGROUNDING"} \
    --val_share 0.001 --exclude "$data"/refcoco/*.jsonl "$@"
