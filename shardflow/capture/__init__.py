"""Tracing and lowering the user's program. This is the layer that talks to JAX."""
