"""Joining the compiler's output to the equations that it came from. Nothing here imports JAX."""
