"""Plain values that describe a program and its communication. Nothing here imports JAX."""
