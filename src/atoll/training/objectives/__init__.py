"""Objectives turn log-probabilities into a loss. `--objective NAME` selects the file of that name."""
