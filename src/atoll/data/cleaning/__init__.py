"""Filtering and deduplicating the rows of training data, and finding those that are in the evaluation data too."""
