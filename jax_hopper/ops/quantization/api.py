"""The public call that quantises an array."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_hopper.ops import checks
from jax_hopper.ops.quantization.quantized import Quantized, checked_block_shape, narrow_dtype
from jax_hopper.spec import blocks


def quantize(x: ArrayLike, block_shape: Sequence[int], dtype: DTypeLike = jnp.float8_e4m3fn) -> Quantized:
    """Rounds `x` to the nearest values of `dtype`, with a scale for each block that spans the block's range.

    A block of zeros gives zeros, and one that holds a NaN or an infinity gives NaN.

    Args:
        x: Floats. The scales are float32, but bfloat16 for integers from bfloat16.
        block_shape: The size of a block along the last axes. For `[K, N]` weights, `(K, 1)` gives a scale for each
            column, and `(128, 1)` one for each group of 128. Blocks at an edge may be partial.
        dtype: Any that `Quantized` takes. For `uint4`, each block gets a zero point too.
    """
    x, given, dtype = checks.floats("x", x), checked_block_shape(block_shape), narrow_dtype("dtype", dtype)
    if len(given) > x.ndim:
        raise ValueError(f"block_shape {given} has more axes than x, whose shape is {x.shape}.")
    rounded = functools.partial(blocks.quantized, (1,) * (x.ndim - len(given)) + given, dtype)
    values, scales, zero_points = blocks.keeping_sharding(rounded, x)
    return Quantized(values, scales, zero_points, given)
