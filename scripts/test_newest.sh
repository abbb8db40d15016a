#!/usr/bin/env bash
# The tests of the models, rollouts and trainers on the newest transformers that pyproject.toml accepts, laid over .venv.
set -euo pipefail
export OWN_VENV=1
# shellcheck source=scripts/venv.sh
source "$(dirname "$0")/venv.sh"
install transformers-newest "$(grep -o 'transformers>=[0-9.,<]*' "$ROOT/pyproject.toml")" --target "$ROOT/.venv/newest" --no-deps
[ $# -gt 0 ] || set -- tests/{model,rollout,training}
PYTHONPATH=$ROOT/.venv/newest exec "$ROOT/scripts/test.sh" -m 'not (vllm or realdata or browser or gpu or slow)' "$@"
