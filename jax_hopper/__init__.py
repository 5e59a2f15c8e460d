"""Fused attention and matrix products for JAX on NVIDIA Hopper GPUs."""

import importlib
from typing import TYPE_CHECKING, Any

from jax_hopper.toolchain.errors import ToolchainError

if TYPE_CHECKING:
    from jax_hopper import flax
    from jax_hopper.ops.attention.api import attention
    from jax_hopper.ops.matmul.api import dot_general, gated_matmul, matmul, ragged_dot
    from jax_hopper.toolchain.api import triton_call

__all__ = ["ToolchainError", "attention", "dot_general", "flax", "gated_matmul", "matmul", "ragged_dot", "triton_call"]
__version__ = "0.1.0"

# Names load on first use, so that the doctor starts even where JAX cannot be imported.
_HOMES = {"attention": "ops.attention.api", "triton_call": "toolchain.api", "flax": "flax"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_HOMES.get(name, 'ops.matmul.api')}")
    globals()[name] = module if name == "flax" else getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
