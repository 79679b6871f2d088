"""The paged KV cache: its tensors, and the pool that allocates blocks and finds cached prefixes."""
