"""nanoground against TRL: `python -m scripts.benchmark`."""
