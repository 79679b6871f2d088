"""The kernels in plain torch, for any device. Other backends inherit from these, and are tested against them."""
