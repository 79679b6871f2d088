"""Says whether a pool, replicas or one machine is fastest on the machines at hand."""
