"""Attention's parameters and its definition."""
