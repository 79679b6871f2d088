"""Scoring completions against reference responses: the metrics, their confidence intervals, and what a run keeps."""
