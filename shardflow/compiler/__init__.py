"""Running XLA's sharding propagation and partitioner, and no more of the compiler than that."""
