"""The teacher of knowledge distillation. It runs once, before training, and its outputs are cached on disk."""
