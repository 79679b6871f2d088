"""The model runner: it loads a transformers model, or one rank's shard of it, and runs it over the paged KV cache."""
