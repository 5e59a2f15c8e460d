"""A dQ accumulator that several backward calls add to, each for some of the keys.

It is [*batch, N, T, D] in size, padded to whole tiles, but only its implementation knows its order. The Hopper kernel
adds to it in place. For any other, XLA does.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_hopper.spec.attention.params import DQ_ACCUM, BackwardSpec
from jax_hopper.spec.precision import wide_type

AXES = ("heads", "padded_queries", "padded_size")


def columns(size: int) -> int:
    """Wide heads have a multiple of 64, so that two CTAs can share them."""
    return size + -size % (32 if size <= 128 else 64)


def accum_type(query: jax.Array | jax.ShapeDtypeStruct, batch: tuple[int, ...]) -> jax.ShapeDtypeStruct:
    length, heads, size = query.shape[-3:]
    shape = (*batch, heads, length + -length % 64, columns(size))
    return jax.ShapeDtypeStruct(shape, wide_type(query.dtype))


def added_by_xla(spec: BackwardSpec, backward: Callable[[BackwardSpec], dict[str, jax.Array]]) -> dict[str, jax.Array]:
    wanted, earlier = dict(spec.wanted), spec.dq_accum
    like, dtype = wanted.pop(DQ_ACCUM, None), wanted["query"].dtype
    # The parts may be far larger than their sum, so none is rounded.
    wanted["query"] = wanted["query"].update(dtype=wide_type(dtype))
    grads = backward(spec._replace(dq_accum=None, wanted=wanted))
    own = grads["query"].swapaxes(-2, -3)
    if like is not None:
        padded = jnp.pad(own, [(0, whole - size) for whole, size in zip(like.shape, own.shape, strict=True)])
        grads[DQ_ACCUM] = padded if earlier is None else earlier + padded
    total = own if earlier is None else earlier[..., : own.shape[-2], : own.shape[-1]] + own
    return grads | {"query": total.astype(dtype).swapaxes(-2, -3)}
