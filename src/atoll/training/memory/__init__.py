"""Fits a job into memory: micro-batch size, activation checkpointing and offloading."""
