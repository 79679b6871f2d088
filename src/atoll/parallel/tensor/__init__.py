"""Tensor parallelism: each process holds some of every block's heads and inner width."""
