"""Which tokens go into the next forward pass. No tensors, no I/O and no clock."""
