#!/usr/bin/env bash
# Sourced by the scripts that set themselves up. Afterwards "$PYTHON" has what training needs, and the modules in $NEEDS.
#
# If the user's environment has all that, it is used as it is, and nothing is installed. Otherwise, or with OWN_VENV=1,
# .venv is made, filled with the pinned versions and activated.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# uv installs no bytecode. Where none may be written either, every process compiles torch anew, for half a minute.
unset PYTHONDONTWRITEBYTECODE

# Prints the interpreter to try before .venv: the one that $PYTHON names or, if there is no .venv, the PATH's.
users_python() {
  if [ -n "${PYTHON:-}" ]; then
    echo "$PYTHON"
  elif [ ! -x "$ROOT/.venv/bin/python" ]; then
    command -v python || command -v python3 || true
  fi
}

# is_ready PYTHON: succeeds if that interpreter has what training needs, and the modules in $NEEDS.
is_ready() {
  # shellcheck disable=SC2086  # NEEDS is a list of words
  [ -n "$1" ] && "$1" "$ROOT/scripts/ready.py" ${NEEDS:-} 2> /dev/null
}

# Makes .venv, with no packages in it but pip.
make_venv() {
  local base_python
  base_python=${PYTHON:-$(command -v python3.11 || command -v python3)}
  if ! "$base_python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "error: Python 3.11 is needed; set PYTHON to its path" >&2
    exit 1
  fi
  "$base_python" -m venv "$ROOT/.venv"
}

# install NAME REQUIREMENTS [pip flags]: installs them into .venv, unless the same text was installed under that name.
install() {
  local name=$1
  local requirements=$2
  shift 2
  local stamp=$VIRTUAL_ENV/$name.txt
  if [ "$(cat "$stamp" 2> /dev/null)" = "$requirements" ]; then
    return 0
  fi
  echo "installing $name into .venv" >&2
  echo "$requirements" > "$stamp.new"
  # uv is many times faster than pip. If it fails, pip may still work, since it knows the user's index settings.
  if ! { python -m pip install -q uv && python -m uv pip install -q -r "$stamp.new" "$@"; }; then
    python -m pip install -q -r "$stamp.new" "$@"
  fi
  mv "$stamp.new" "$stamp"
}

candidate=$(users_python)
if [ -z "${OWN_VENV:-}" ] && is_ready "$candidate"; then
  export PYTHON=$candidate
  install() { :; }  # nothing is ever installed into an environment of the user's
  return
fi

if [ ! -x "$ROOT/.venv/bin/python" ]; then
  make_venv
fi
export VIRTUAL_ENV=$ROOT/.venv
export PATH=$VIRTUAL_ENV/bin:$PATH
export PYTHON=$VIRTUAL_ENV/bin/python
install requirements "$(grep -v '^vllm' "$ROOT/requirements.txt")"
