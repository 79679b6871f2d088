"""Reinforcement learning: the training loop, on answers that the serving engine writes."""
