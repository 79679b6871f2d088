"""What a run stores: its directory, checkpoints and exported model."""
