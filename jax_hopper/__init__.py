"""Fused attention for JAX on NVIDIA Hopper GPUs."""

from jax_hopper import flax
from jax_hopper.ops.attention.api import attention
from jax_hopper.toolchain.errors import ToolchainError

__all__ = ["ToolchainError", "attention", "flax"]
__version__ = "0.1.0"
