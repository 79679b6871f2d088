"""An island of several processes. The first runs the training loop, and all of them compute."""
