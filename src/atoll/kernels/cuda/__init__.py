"""The backends for NVIDIA GPUs. Each fast kernel is compared with the reference before its first use."""
