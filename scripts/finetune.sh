#!/usr/bin/env bash
# Runs finetune.py, which says how, in $PYTHON's environment if that is ready, or else in .venv.
set -euo pipefail
if [[ $# -lt 3 || $1 == -* || $2 == -* ]]; then
  echo "usage: $0 OUT_DIR NEW_PHOTOS --source {yolo,coco,voc} --input EXPORT [prepare_data.py flags...]" >&2
  exit 2
fi
NEEDS='peft pycocotools yaml imagehash'
# shellcheck source=scripts/venv.sh
source "$(dirname "$0")/venv.sh"
if nvidia-smi -L > /dev/null 2>&1; then install vllm "$(cat "$ROOT/requirements.txt")"; fi
PYTHONPATH="$ROOT${PYTHONPATH:+:$PYTHONPATH}" exec "$PYTHON" "$ROOT/scripts/finetune.py" "$@"
