"""Fully sharded data parallelism (ZeRO). Weights, gradients and optimizer state each have their own shard count."""
