"""Dimension rules: which dimensions of a primitive's operands and results are the same. Nothing here imports JAX."""
