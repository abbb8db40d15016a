#!/usr/bin/env bash
# Sourced by the scripts that set themselves up. Afterwards "$PYTHON" has what training needs, and the modules in $NEEDS.
#
# If the user's environment has all that, it is used as it is, and nothing is installed. Otherwise, or with OWN_VENV=1,
# .venv is made, filled with the pinned versions and activated.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# uv installs no bytecode. Where none may be written either, every process compiles torch anew, for half a minute.
unset PYTHONDONTWRITEBYTECODE
venv_python=$ROOT/.venv/bin/python

# Succeeds if .venv was made to its end. `python -m venv` links the interpreter first, and may fail after that.
has_venv() {
  [ -f "$ROOT/.venv/bin/activate" ] && "$venv_python" -c 'import pip' 2> /dev/null
}

# Prints the interpreter to try before .venv: the one that $PYTHON names or, if there is no .venv, the PATH's.
users_python() {
  if [ -n "${PYTHON:-}" ]; then
    echo "$PYTHON"
  elif ! has_venv; then
    command -v python || command -v python3 || true
  fi
}

# is_ready PYTHON: succeeds if that interpreter has what training needs, and the modules in $NEEDS.
is_ready() {
  # shellcheck disable=SC2086  # NEEDS is a list of words
  [ -n "$1" ] && "$1" "$ROOT/scripts/ready.py" ${NEEDS:-} 2> /dev/null
}

# Makes .venv, or completes one that is half made. No package that is in it is removed.
make_venv() {
  if "$venv_python" -c 'import ensurepip' 2> /dev/null; then
    "$venv_python" -m venv "$ROOT/.venv"
    return
  fi
  local base_python version
  base_python=${PYTHON:-$(command -v python3.11 || command -v python3)}
  if ! "$base_python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "error: Python 3.11 is needed; set PYTHON to its path" >&2
    exit 1
  fi
  if ! "$base_python" -c 'import ensurepip' 2> /dev/null; then
    version=$("$base_python" -c 'import sysconfig; print(sysconfig.get_python_version())')
    echo "error: $base_python cannot make .venv, since it lacks ensurepip." >&2
    echo "On Debian or Ubuntu: sudo apt install python$version-venv. Then run this command again." >&2
    exit 1
  fi
  # `venv` would keep the links to another interpreter, and `install` would trust the stamps of that one's packages.
  rm -f "$ROOT"/.venv/bin/python{,3,3.*} "$ROOT"/.venv/*.txt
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

if ! has_venv; then
  make_venv
fi
export VIRTUAL_ENV=$ROOT/.venv
export PATH=$VIRTUAL_ENV/bin:$PATH
export PYTHON=$venv_python
install requirements "$(grep -v '^vllm' "$ROOT/requirements.txt")"
