"""Fused attention and matrix products for JAX on NVIDIA Hopper GPUs."""

from jax_hopper import flax
from jax_hopper.ops.attention.api import attention
from jax_hopper.ops.matmul.api import dot_general, gated_matmul, matmul, ragged_dot
from jax_hopper.toolchain.errors import ToolchainError

__all__ = ["ToolchainError", "attention", "dot_general", "flax", "gated_matmul", "matmul", "ragged_dot"]
__version__ = "0.1.0"
