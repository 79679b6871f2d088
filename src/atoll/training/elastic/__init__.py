"""Elastic training: joining a run, transferring state, and agreeing on it after a membership change."""
