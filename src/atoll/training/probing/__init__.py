"""The side of `atoll probe` that knows about training: its options, its local islands, and what a model needs."""
