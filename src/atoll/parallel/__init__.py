"""Parallelism within one island (FSDP, tensor, pipeline, context and expert), and layer-wise offloading."""
