"""Child processes: starting them, talking to them, and noticing how they end."""
