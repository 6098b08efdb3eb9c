"""Helpers for arrays in hand, apart from the analysis."""
