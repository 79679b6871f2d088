"""A model that passes through a few slots of memory, block by block."""
