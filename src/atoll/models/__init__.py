"""The glue to transformers: loading, the tuned forward pass and the transforms."""
