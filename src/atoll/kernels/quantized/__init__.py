"""Weights that stay packed in memory: the block types, and the tensor that holds them."""
