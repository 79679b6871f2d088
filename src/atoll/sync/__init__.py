"""Synchronization between islands: what they exchange, when, and how they merge it."""
