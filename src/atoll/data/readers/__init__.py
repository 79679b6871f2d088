"""One streaming reader for each file format. They know nothing of tokens."""
