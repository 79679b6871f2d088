"""Executors run forward and backward wherever the weights live: in memory, offloaded or sharded."""
