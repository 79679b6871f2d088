"""`make gpu-check`: tests atoll on this machine's GPU, times it beside transformers, and prints one table."""
