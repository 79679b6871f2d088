"""Context parallelism: rows whose tokens lie on several processes."""
