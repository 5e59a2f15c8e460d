"""The public call that quantises an array."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_hopper.ops import checks
from jax_hopper.ops.quantization.quantized import Quantized, checked_block_shape, narrow_dtype
from jax_hopper.spec import blocks


def quantize(x: ArrayLike, block_shape: Sequence[int], dtype: DTypeLike = jnp.float8_e4m3fn) -> Quantized:
    """Rounds `x` to the nearest values of `dtype`, with a scale for each block that spans the block's range.

    A block of zeros gives zeros, and one that holds a NaN or an infinity gives NaN.

    Args:
        x: Floats. The scales are bfloat16 if these are, and otherwise float32.
        block_shape: The size of a block along the last axes. For `[K, N]` weights, `(K, 1)` gives a scale for each
            column, and `(128, 1)` one for each group of 128. Blocks at an edge may be partial.
        dtype: Any that `Quantized` takes. For `uint4`, each block gets a zero point too.
    """
    x, given, dtype = checks.floats("x", x), checked_block_shape(block_shape), narrow_dtype("dtype", dtype)
    if len(given) > x.ndim:
        raise ValueError(f"block_shape {given} has more axes than x, whose shape is {x.shape}.")
    rounded = functools.partial(_rounded, (1,) * (x.ndim - len(given)) + given, dtype)
    values, scales, zero_points = blocks.keeping_sharding(rounded, x)
    return Quantized(values, scales, zero_points, given)


def _rounded(block: tuple[int, ...], dtype: Any, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    blocked, inner = _in_blocks(x.astype(jnp.float32), block), tuple(range(1, 2 * x.ndim, 2))
    is_float = jnp.issubdtype(dtype, jnp.floating)
    most = float((jnp.finfo if is_float else jnp.iinfo)(dtype).max)
    if dtype == jnp.uint4:
        low = blocked.min(inner, keepdims=True, initial=0)
        least, step = 0.0, blocked.max(inner, keepdims=True, initial=0) / most - low / most
    else:
        least, step = -most, jnp.abs(blocked).max(inner, keepdims=True, initial=0) / most
    # Scales of the inputs' own dtype take the kernel one instruction. Float16 would lack the range for them.
    stored = jnp.finfo(jnp.bfloat16 if x.dtype == jnp.bfloat16 else jnp.float32)
    # XLA may skip the rounding of a cast.
    step = jax.lax.reduce_precision(jnp.maximum(step, float(stored.tiny)), stored.nexp, stored.nmant)
    step = jnp.where(jnp.isfinite(step), step, jnp.nan)
    values, zero_points = blocked / step if is_float else jnp.round(blocked / step), None
    if dtype == jnp.uint4:
        zero = jnp.round(-low / step)
        values, zero_points = values + zero, zero.squeeze(inner).astype(dtype)
    values = jnp.clip(values, least, most).astype(dtype)
    for axis in range(x.ndim):
        values = jax.lax.collapse(values, axis, axis + 2)
    return jax.lax.slice(values, (0,) * x.ndim, x.shape), step.squeeze(inner).astype(stored.dtype), zero_points


def _in_blocks(x: jax.Array, block: tuple[int, ...]) -> jax.Array:
    """Each axis becomes two: which block, and where in it. Partial blocks are filled with zeros."""
    block = tuple(max(min(own, size), 1) for size, own in zip(x.shape, block, strict=True))
    if any(missing := [-size % own for size, own in zip(x.shape, block, strict=True)]):
        x = jnp.pad(x, [(0, count) for count in missing])
    for axis, own in reversed([*enumerate(block)]):
        x = x.reshape(*x.shape[:axis], x.shape[axis] // own, own, *x.shape[axis + 1 :])
    return x
