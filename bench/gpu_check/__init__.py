"""The check for a GPU's owner: `python -m bench.gpu_check --output FOLDER`. docs/gpu.md describes it."""
