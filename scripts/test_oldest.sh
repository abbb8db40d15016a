#!/usr/bin/env bash
# Runs the trainers' tests on the oldest versions that pyproject.toml accepts, without vllm, datasets, wandb, trl,
# ijson or defusedxml. That environment is made in $BARE (default: .venv-oldest). Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
bare=${BARE:-.venv-oldest}
if ! "$bare/bin/python" scripts/ready.py pytest requests hypothesis pycocotools openai imagehash 2> /dev/null; then
  python3 -m venv "$bare"
  "$bare/bin/pip" install -q torch===2.11.0 torchvision==0.26.0 transformers==5.17.0 accelerate==1.15.0 \
    peft bitsandbytes scipy pyarrow matplotlib pillow requests pytest hypothesis pycocotools openai imagehash
fi
OMP_NUM_THREADS=1 exec "$bare/bin/python" -m pytest -q tests/training tests/model tests/rollout -k 'not (wandb or no_secret)' "$@"
