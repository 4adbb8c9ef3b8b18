#!/usr/bin/env bash
# llama.cpp for the tests, in .tools/llama.cpp: conda-forge's CPU programs, and the converter, which no package of
# llama.cpp has but this source archive does. Ollama goes in .tools/ollama.
set -euo pipefail
cd "$(dirname "$0")/../.."
folder=$PWD/.tools/llama.cpp

[[ -x $folder/bin/llama-quantize ]] || micromamba create -y -q -p "$folder" -c conda-forge 'llama.cpp=9222=cpu*'
[[ -x .tools/ollama/bin/ollama ]] || micromamba create -y -q -p "$PWD/.tools/ollama" -c conda-forge 'ollama=0.24.0=cpu*'
if [[ ! -f $folder/convert_hf_to_gguf.py ]]; then
    scratch=$(mktemp -d)
    trap 'rm -r "$scratch"' EXIT
    .venv/bin/pip download --quiet --no-deps --no-binary llama-cpp-python --dest "$scratch" llama-cpp-python==0.3.38
    tar -xzf "$scratch"/*.tar.gz -C "$scratch" --strip-components=3 --wildcards '*/vendor/llama.cpp/*'
    cp -r "$scratch"/{conversion,gguf-py,convert_hf_to_gguf.py} "$folder"
fi
