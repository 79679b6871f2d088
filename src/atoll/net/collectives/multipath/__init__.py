"""Carries one gloo connection over several network paths at once."""
