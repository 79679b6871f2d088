"""Leaderless membership: which islands are in the run, and the control connections between them."""
