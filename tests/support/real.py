"""A small model with real weights. Random ones are far less sensitive to rounding."""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS = Path(__file__).parents[2] / "examples/ships_log.jsonl"
# As it was before the tests were cut off from the Hub and from the developer's cache.
OUTER_ENVIRONMENT = dict(os.environ)
FETCH = f"""from huggingface_hub import snapshot_download
print(snapshot_download({NAME!r}, allow_patterns=["*.json", "*.safetensors"], ignore_patterns="*/*"))"""


@cache
def model_folder():
    found = subprocess.run([sys.executable, "-c", FETCH], env=OUTER_ENVIRONMENT, capture_output=True, text=True)
    assert found.returncode == 0, found.stderr
    return Path(found.stdout.splitlines()[-1])
