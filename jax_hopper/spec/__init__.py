"""What each op is given, and its definition in plain JAX. Nothing here needs Triton."""
