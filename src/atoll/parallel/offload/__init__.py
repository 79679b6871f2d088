"""Layer-wise offloading: a model's weights pass through one or two slots of memory, a block at a time."""
