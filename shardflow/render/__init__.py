"""Reports as text, Markdown and pictures. Nothing here imports JAX."""
