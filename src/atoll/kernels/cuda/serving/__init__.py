"""The GPU kernels of serving: paged attention, fused blocks and CUDA graphs."""
