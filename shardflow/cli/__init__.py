"""The `shardflow` command. JAX is imported only when a target needs it."""
