"""The schedulers, which choose the tokens of the next forward pass. They use no tensors, no I/O and no clock."""
