"""The compute kernels of training and serving. `base.Backend` is their interface, and `select_backend` picks one."""
