"""Context parallelism: the tokens of one sample lie on several ranks."""
