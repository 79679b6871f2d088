"""The compute kernels of training and serving."""
