#!/usr/bin/env bash
# The tests that need nothing but Python 3.11. Arguments go to pytest; docs/development.md has the other tests.
set -euo pipefail
# shellcheck source=scripts/venv.sh
source "$(dirname "$0")/venv.sh"
cd "$ROOT"
install requirements-dev "$(grep -hv '^vllm' requirements.txt requirements-dev.txt)"
# The test models are so small that threads only cost time.
OMP_NUM_THREADS=${OMP_NUM_THREADS:-1} exec python -m pytest -q "$@"
