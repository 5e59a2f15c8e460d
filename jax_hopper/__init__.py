"""Fused attention and matrix products for JAX on NVIDIA Hopper GPUs."""

import importlib
from typing import TYPE_CHECKING, Any

from jax_hopper.toolchain.errors import ToolchainError as ToolchainError

if TYPE_CHECKING:
    from jax_hopper import checkpoint_policies as checkpoint_policies
    from jax_hopper import flax as flax
    from jax_hopper import float8 as float8
    from jax_hopper.ops.attention.api import attention as attention
    from jax_hopper.ops.attention.merge import merge_attention as merge_attention
    from jax_hopper.ops.cross_entropy.api import linear_cross_entropy as linear_cross_entropy
    from jax_hopper.ops.explain import explain as explain
    from jax_hopper.ops.matmul.api import dot_general as dot_general
    from jax_hopper.ops.matmul.api import matmul as matmul
    from jax_hopper.ops.matmul.api import ragged_dot as ragged_dot
    from jax_hopper.ops.matmul.gated import gated_matmul as gated_matmul
    from jax_hopper.ops.moe.api import moe as moe
    from jax_hopper.ops.paged.api import paged_attention as paged_attention
    from jax_hopper.ops.paged.api import ragged_paged_attention as ragged_paged_attention
    from jax_hopper.ops.paged.append import append_pages as append_pages
    from jax_hopper.ops.quantization.api import quantize as quantize
    from jax_hopper.ops.quantization.quantized import Quantized as Quantized
    from jax_hopper.ops.ring.api import ring_attention as ring_attention
    from jax_hopper.ops.ring.layouts import from_zigzag as from_zigzag
    from jax_hopper.ops.ring.layouts import to_zigzag as to_zigzag
    from jax_hopper.toolchain.api import triton_call as triton_call

__version__ = "0.1.0"

# Names load on first use, so that the doctor starts even where JAX cannot be imported.
_HOMES = {
    "attention": "ops.attention.api",
    **dict.fromkeys(("paged_attention", "ragged_paged_attention"), "ops.paged.api"),
    "append_pages": "ops.paged.append",
    "merge_attention": "ops.attention.merge",
    "ring_attention": "ops.ring.api",
    **dict.fromkeys(("from_zigzag", "to_zigzag"), "ops.ring.layouts"),
    **dict.fromkeys(("dot_general", "matmul", "ragged_dot"), "ops.matmul.api"),
    "gated_matmul": "ops.matmul.gated",
    "linear_cross_entropy": "ops.cross_entropy.api",
    "moe": "ops.moe.api",
    "Quantized": "ops.quantization.quantized",
    "quantize": "ops.quantization.api",
    "explain": "ops.explain",
    "triton_call": "toolchain.api",
    "checkpoint_policies": "checkpoint_policies",
    "flax": "flax",
    "float8": "float8",
}
__all__ = ["ToolchainError", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_HOMES[name]}")
    globals()[name] = module if _HOMES[name] == name else getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
