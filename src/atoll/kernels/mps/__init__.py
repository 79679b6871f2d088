"""The kernels of a Mac's GPU."""
