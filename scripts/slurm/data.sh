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
# The published recipe's data, under DIR. Further flags go to prepare_data.py. It also runs without SLURM.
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

# prepare NAME SCRIPT FLAGS: make $data/NAME unless it is finished. What a killed job left there is started over.
prepare() {
    local folder=$data/$1 mark=$data/.preparing-$1
    if [[ ! -f $folder/summary.json ]]; then
        if [[ -f $mark ]]; then rm -rf -- "$folder"; fi
        if [[ ! -e $folder ]]; then touch -- "$mark"; fi  # a folder that somebody else made is never removed
        if ! "${PYTHON:-python}" "${NANOGROUND_DIR:-.}/$2" --output "$folder" "${@:3}"; then
            if [[ ! -e $folder ]]; then rm -f -- "$mark"; fi
            exit 1
        fi
    fi
    rm -f -- "$mark"
}

mkdir -p -- "$data"
refcoco=(--source refcoco --input "${REFCOCO:-jxu124}"/refcoco{,plus,g} ${COCO_IMAGES:+--images "$COCO_IMAGES"})
prepare refcoco prepare_evals.py "${refcoco[@]}"
prepare refcoco_first prepare_evals.py "${refcoco[@]}" --first_expression
prepare mgrounding prepare_data.py --source mgrounding ${MGROUNDING:+--input "$MGROUNDING"} \
    --val_share 0.001 --exclude "$data"/refcoco/*.jsonl "$@"
