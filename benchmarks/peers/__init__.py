"""The tools that atoll is measured against. Each runs as `python -m peers.NAME` and writes a run folder."""
