"""The kernels for CPUs: oneDNN's matmuls where they are faster, and serving's forward pass in C."""
