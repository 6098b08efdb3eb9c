"""XLA's text to plain values. Nothing here imports JAX."""
