"""Sends a run's files and training state to other islands."""
