"""Greedy completions for `--metric`, from the inference engine: in `eval`, and beside a trainer."""
