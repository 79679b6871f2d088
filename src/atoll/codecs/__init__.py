"""Tensors to fewer bytes, and back."""
