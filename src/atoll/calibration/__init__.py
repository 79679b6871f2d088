"""Quantizes a whole model, guided by what it computes on calibration text."""
