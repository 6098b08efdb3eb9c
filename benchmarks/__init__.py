"""Measurements that the documentation quotes. They are too slow, or need too much, to be tests."""
