"""Replicas and ranks in other processes, on this machine or others."""
