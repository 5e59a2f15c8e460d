"""JAX code: what a call means, and how it behaves under transforms."""
