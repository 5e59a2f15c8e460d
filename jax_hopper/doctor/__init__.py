"""`python -m jax_hopper doctor`."""
