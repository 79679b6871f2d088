"""The training job: its config, its one loop, and what surrounds them."""
