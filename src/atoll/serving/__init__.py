"""Serving and batch generation: one loop, and what feeds it."""
