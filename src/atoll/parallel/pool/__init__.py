"""What training and serving share of a pool: where its stages lie, and how they are compressed."""
