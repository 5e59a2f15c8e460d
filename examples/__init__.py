"""Programs that use jax_hopper. Run them from the root, as in `python -m examples.train`."""
