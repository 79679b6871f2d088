"""How the islands of a pool share one model: placing its stages, keeping copies of their state, and recovering."""
