"""Products for training in float8. They take and give 16-bit arrays, and keep no state."""

from jax_hopper.ops.matmul.float8 import dot_general, ragged_dot

__all__ = ["dot_general", "ragged_dot"]
