"""What lasts: snapshots of a run, and the stores that keep them."""
