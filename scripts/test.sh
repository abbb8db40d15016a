#!/usr/bin/env bash
# Runs the tests that need nothing but Python 3.11. Arguments go to pytest; docs/development.md has the other tests.
set -euo pipefail
NEEDS='pytest xdist hypothesis trl datasets peft bitsandbytes math_verify wandb ijson imagehash defusedxml json_repair matplotlib pycocotools yaml'
# shellcheck source=scripts/venv.sh
source "$(dirname "$0")/venv.sh"
cd "$ROOT"
install requirements-dev "$(grep -hv '^vllm\|^openenv\|^gradio\|^playwright' requirements.txt requirements-dev.txt)"
# openenv goes into a folder of its own, with only what its client and its server import.
install openenv "$(grep '^openenv' requirements-dev.txt)" --target .venv/openenv --no-deps
install openenv-imports $'fastmcp-slim[client,server]==3.4.17\nfastapi\nuvicorn\nwebsockets' --target .venv/openenv
# Gradio needs an older Pillow, so it has a folder of its own too. Playwright drives the system's Chromium.
install demo "$(grep '^gradio\|^playwright' requirements-dev.txt)" --target .venv/demo
# The test models are so small that threads only cost time.
# Each of two processes takes a whole file at a time, so that a file's fixtures are built once.
OMP_NUM_THREADS=${OMP_NUM_THREADS:-1} exec "$PYTHON" -m pytest -q -n 2 --dist loadfile --no-loadscope-reorder "$@"
