"""Attention: its arguments, its gradient and its XLA form."""
