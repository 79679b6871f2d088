"""`atoll rl`: the training loop, on rollouts that the serving engine generates."""
