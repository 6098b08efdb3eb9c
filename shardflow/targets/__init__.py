"""From a TARGET that is written in Python to its programs."""
