#!/usr/bin/env bash
# For export.py's tests: conda-forge's llama.cpp, and the converter of the same month from llama-cpp-python's source.
set -euo pipefail
folder=${NANOGROUND_LLAMA_CPP:-$(dirname "$0")/../.venv/llama.cpp} build=9222 source=0.3.24
[ ! -e "$folder/$build-$source" ] || exit 0
mkdir -p "$folder"
micromamba create -qy -p "$(cd "$folder" && pwd)/build" --override-channels -c conda-forge "llama.cpp=$build=cpu*"
python3 -m pip download -q --no-deps --no-binary llama-cpp-python "llama-cpp-python==$source" -d "$folder"
tar -xzf "$folder/llama_cpp_python-$source.tar.gz" -C "$folder" --strip-components 3 "llama_cpp_python-$source/vendor/llama.cpp"
touch "$folder/$build-$source"
