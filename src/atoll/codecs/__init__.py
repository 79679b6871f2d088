"""Lossy compression of flat tensors, for exchange between islands."""
