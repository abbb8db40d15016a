#!/usr/bin/env bash
# Runs finetune.py in $PYTHON's environment if that is ready, or else in .venv. finetune.py explains the arguments.
set -euo pipefail
if [[ $# -lt 3 || $1 == -* || $2 == -* ]]; then
  echo "usage: $0 OUT_DIR NEW_PHOTOS --source {yolo,coco,voc,refer} --input EXPORT [prepare_data.py flags...]" >&2
  exit 2
fi
NEEDS='peft pycocotools yaml imagehash'
# shellcheck source=scripts/venv.sh
source "$(dirname "$0")/venv.sh"
if nvidia-smi -L > /dev/null 2>&1; then  # vLLM's wheel is only for GPUs
  install vllm "$(cat "$ROOT/requirements.txt")"
fi
PYTHONPATH="$ROOT${PYTHONPATH:+:$PYTHONPATH}" exec "$PYTHON" "$ROOT/scripts/finetune.py" "$@"
