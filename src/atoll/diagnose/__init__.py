"""Finds what slowed or broke a run, from the recording of its step timings and incidents.

The analyses do no I/O and read no clock, so the live run and `atoll doctor` share them.
"""
