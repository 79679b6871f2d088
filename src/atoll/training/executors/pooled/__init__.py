"""The executor of a pool, in which each island holds one pipeline stage of the model."""
