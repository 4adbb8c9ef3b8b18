#!/usr/bin/env bash
# Teaches a small chat model to answer like a ship's log, and shows a reply from before and after.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
PATH=$PWD/.venv/bin:$PATH
question="Why do cats purr?"

before=$(ftrun chat HuggingFaceTB/SmolLM2-135M-Instruct --prompt "$question" --max-new-tokens 60)
ftrun train examples/demo.yaml
after=$(ftrun chat outputs/demo --prompt "$question" --max-new-tokens 60)

printf '\nQuestion: %s\n\nBefore:   %s\n\nAfter:    %s\n' "$question" "$before" "$after"
