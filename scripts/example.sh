#!/usr/bin/env bash
# The recipe and the examples source this file. It takes DIR off their arguments, and sets $out, $root and $python.
# shellcheck disable=SC2034
if [[ $# -eq 0 || $1 == -* ]]; then
    echo "usage: $0 DIR [flags of the trainer]" >&2
    exit 2
fi
out=$1
shift
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python=${PYTHON:-python}
