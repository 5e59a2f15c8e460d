"""Small arrays with one number for each query, key, head or sequence, in the form that kernels read."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jax_hopper.kernels.common.strided import Strided, address, strided

# More than any tile can overhang the end of a sequence.
_SLACK = 256


def per_position(array: jax.Array | None, length: int, batch: tuple[int, ...]) -> Strided | None:
    """From [*batch, length] or [*batch, heads, length]. Padded with zeros, so that loads need no mask."""
    if array is None:
        return None
    # Loads of under four bytes cannot be pipelined.
    array = jnp.broadcast_to(array.astype(jnp.int32) if array.dtype == bool else array, (*array.shape[:-1], length))
    array = jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, _SLACK + -length % 8)])
    return strided(array.reshape(*array.shape[: len(batch)], -1, 1, array.shape[-1]), batch)


def per_head(array: jax.Array | None, batch: tuple[int, ...]) -> Strided | None:
    """From [*batch] or [*batch, heads]."""
    return None if array is None else strided(array.reshape(*array.shape[: len(batch)], -1, 1, 1), batch)


@triton.jit
def look_up(array: Strided, batch: tl.tensor, head: tl.tensor = 0, position: tl.tensor = 0) -> tl.tensor:
    return tl.load(address(array, batch, head, 0, position))
