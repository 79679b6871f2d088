"""ZeRO: weights, gradients and the optimiser, each sharded over its own levels of links."""
