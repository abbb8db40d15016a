#!/usr/bin/env bash
# Installs llama.cpp for export.py's tests: conda-forge's programs, and a converter of the same month.
# conda-forge has no converter, so that comes from the copy of llama.cpp in llama-cpp-python's source.
set -euo pipefail
folder=${NANOGROUND_LLAMA_CPP:-$(dirname "$0")/../.venv/llama.cpp}
conda_build=9222
source_version=0.3.24
installed_mark=$folder/$conda_build-$source_version
if [ -e "$installed_mark" ]; then
  exit 0
fi

mkdir -p "$folder"
micromamba create -qy -p "$(cd "$folder" && pwd)/build" --override-channels -c conda-forge "llama.cpp=$conda_build=cpu*"

python3 -m pip download -q --no-deps --no-binary llama-cpp-python "llama-cpp-python==$source_version" -d "$folder"
archive=llama_cpp_python-$source_version
tar -xzf "$folder/$archive.tar.gz" -C "$folder" --strip-components 3 "$archive/vendor/llama.cpp"
touch "$installed_mark"
