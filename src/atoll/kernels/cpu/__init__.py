"""The decode step in C, for CPUs. It is compiled for the machine at first use, and torch stands in without it."""
