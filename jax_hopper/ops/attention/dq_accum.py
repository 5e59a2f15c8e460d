"""A dQ accumulator that several backward calls add to, each for some of the keys.

It is [*batch, N, T, D] in size, padded to whole tiles, but only its implementation knows its order.
The Hopper kernel adds to it in place. For any other, XLA does.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_hopper.spec.attention.params import DQ_ACCUM, Inputs, Wanted, wide_type

AXES = ("heads", "padded_queries", "padded_size")
_TILE = 64, 32


def sums_type(inputs: Inputs) -> jax.ShapeDtypeStruct:
    length, heads, size = inputs.query.shape[-3:]
    shape = (*inputs.batch, heads, length + -length % _TILE[0], size + -size % _TILE[1])
    return jax.ShapeDtypeStruct(shape, wide_type(inputs.query.dtype))


def added_by_xla(
    backward: Callable[[Wanted], dict[str, jax.Array]], wanted: Wanted, earlier: jax.Array | None
) -> dict[str, jax.Array]:
    # The parts may be far larger than their sum, so none is rounded.
    wide = wanted["query"].update(dtype=wide_type(wanted["query"].dtype))
    grads = backward({name: like for name, like in wanted.items() if name != DQ_ACCUM} | {"query": wide})
    own = grads["query"].swapaxes(-2, -3)
    if DQ_ACCUM in wanted:
        like = wanted[DQ_ACCUM]
        padded = jnp.pad(own, [(0, whole - size) for whole, size in zip(like.shape, own.shape, strict=True)])
        grads[DQ_ACCUM] = padded if earlier is None else earlier + padded
    total = own if earlier is None else earlier[..., : own.shape[-2], : own.shape[-1]] + own
    return grads | {"query": total.astype(wanted["query"].dtype).swapaxes(-2, -3)}
