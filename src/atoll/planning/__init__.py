"""What a job would take on given machines, without running it."""
