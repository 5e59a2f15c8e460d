"""Sums in 64-bit fixed point. Integers add up alike in any order, and a sum of millions loses nothing to rounding.

A table is [*batch, heads, entries]. Each copy of it has its own scale, from a bound on its terms' absolute values.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jax_hopper.kernels.attention.lookups import look_up, per_head
from jax_hopper.kernels.common.strided import Strided, address, divide, strided
from jax_hopper.spec.broadcasting import sum_to
from jax_hopper.toolchain import launch
from jax_hopper.toolchain.target import Target

# The value of a bound, which leaves room for that bound's own rounding.
FULL_SCALE = tl.constexpr(2.0**61)
_BLOCK = tl.constexpr(1024)


def zeros(shape: tuple[int, ...]) -> jax.Array:
    """JAX need not have 64-bit types."""
    return jnp.zeros((*shape, 2), jnp.int32)


def bounds_of(sizes: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """For a table of that shape, from sums of absolute values that together cover its terms."""
    return sum_to(sizes, jax.ShapeDtypeStruct((*shape[:-1], 1), jnp.float32)) + jnp.finfo(jnp.float32).tiny


def as_floats(totals: jax.Array, bounds: jax.Array) -> jax.Array:
    low, high = totals[..., 0], totals[..., 1] - (totals[..., 0] >> 31)
    return (high.astype(jnp.float32) * 2.0**32 + low.astype(jnp.float32)) / FULL_SCALE.value * bounds


def table_arguments(bounds: jax.Array, shape: tuple[int, ...], batch: tuple[int, ...]) -> dict[str, Any]:
    """Of a launch that adds to a table. `matrices` says to which copy each sequence and head adds."""
    matrices = jnp.arange(math.prod(shape[:-1]), dtype=jnp.int32).reshape(shape[:-1])
    described = {"bounds": per_head(bounds, batch), "matrices": per_head(matrices, batch)}
    return described | {"entries": shape[-1], "totals": zeros(shape), "updates": ("totals",)}


def scattered(target: Target, terms: jax.Array, indices: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """The table of that shape to which each term is added at its index. Their last axis is a multiple of 1,024."""
    (*batch, heads, length), bounds = terms.shape, bounds_of(jnp.abs(terms), shape)
    written = launch.launch(
        attention_add_to_table,
        target,
        ctas=terms.size // _BLOCK.value,
        terms=terms,
        indices=strided(indices[..., None, :], tuple(batch)),
        sizes=(heads, length // _BLOCK.value),
        **table_arguments(bounds, shape, tuple(batch)),
        outputs={},
    )
    return as_floats(written["totals"], bounds)


@triton.jit
def add(table: tl.tensor, index: tl.tensor, inverse_bound: tl.tensor, terms: tl.tensor) -> None:
    places = table + index + tl.zeros(terms.shape, tl.int32)
    tl.atomic_add(places, (terms * inverse_bound * FULL_SCALE).to(tl.int64), terms != 0, sem="relaxed")


@triton.jit
def attention_add_to_table(
    terms: tl.tensor,
    indices: Strided,
    sizes: tl.tuple,
    bounds: Strided,
    matrices: Strided,
    entries: tl.tensor,
    totals: tl.tensor,
) -> None:
    matrix, block = divide(tl.program_id(0), sizes[1])
    batch, head = divide(matrix, sizes[0])
    table = totals.to(tl.pointer_type(tl.int64)) + look_up(matrices, batch, head).to(tl.int64) * entries
    index = tl.load(address(indices, batch, head, 0, block * _BLOCK + tl.arange(0, _BLOCK)))
    own = tl.load(terms + tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK))
    add(table, index, 1.0 / look_up(bounds, batch, head), own)
