"""The real schedules, sync policies and schedulers, and machines that fail, in simulated time."""
