"""What a run reports: metrics, events, step timings and health checks."""
