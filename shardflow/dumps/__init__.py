"""Reports from the compiler's own output, with no Python program at hand. Nothing here imports JAX."""
