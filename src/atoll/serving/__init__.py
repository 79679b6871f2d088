"""Inference for `atoll serve`, `atoll generate` and rollouts. `engine.py` has the loop, and is the place to start."""
