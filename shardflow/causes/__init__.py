"""Why each value is laid out as it is, and why each collective is there. It works on a saved report too."""
