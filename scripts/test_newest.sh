#!/usr/bin/env bash
# Runs the tests of the models, rollouts and trainers on the newest transformers that pyproject.toml accepts.
# That version goes into a folder of its own, which hides the one in .venv. Arguments go to pytest.
set -euo pipefail
export OWN_VENV=1
# shellcheck source=scripts/venv.sh
source "$(dirname "$0")/venv.sh"
accepted_versions=$(grep -o 'transformers>=[0-9.,<]*' "$ROOT/pyproject.toml")
install transformers-newest "$accepted_versions" --target "$ROOT/.venv/newest" --no-deps
if [ $# -eq 0 ]; then
  set -- tests/{model,rollout,training}
fi
PYTHONPATH=$ROOT/.venv/newest exec "$ROOT/scripts/test.sh" -m 'not (vllm or realdata or browser or gpu or slow)' "$@"
