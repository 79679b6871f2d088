"""From data files to tokenized samples, and which samples each step takes."""
