"""Golden files, and what has changed between two programs. Nothing here imports JAX."""
