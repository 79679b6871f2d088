"""Tensor parallelism: each rank holds some of every block's attention heads and MLP width."""
