"""From files to rows of tokens, and which rows each step takes."""
