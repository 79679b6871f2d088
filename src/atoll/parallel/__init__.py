"""Inside one island: sharding, tensor parallelism and pipelines over its processes."""
