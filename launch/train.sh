#!/usr/bin/env bash
# Train on this node. Settings come from the environment, a YAML file or flags:
#   METHOD=lora MODEL_DIR=... DATASET_DIR=... OUTPUT_DIR=... launch/train.sh [CONFIG.yaml] [flags]
set -euo pipefail
PATH=$PATH:$(dirname "${BASH_SOURCE[0]}")/../.venv/bin

# exec, so that a scheduler's signal reaches ftrun and the run is saved.
exec ftrun train "$@"
