"""Attention: its arguments, its gradient, its XLA form and the choice of kernel."""
