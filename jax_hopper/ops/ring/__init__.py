"""Attention over a sequence that is spread among devices."""
