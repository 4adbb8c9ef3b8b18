"""`make gpu-check`: everything that needs a GPU. docs/gpu-check.md describes it, and `check.py` runs it in order."""
