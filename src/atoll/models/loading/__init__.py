"""From `--model` to a config, a tokenizer and weights, and from those back to a folder."""
