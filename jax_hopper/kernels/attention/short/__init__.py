"""Attention over keys that fit one tile. It is bound by memory, so its CTAs are small and many."""
