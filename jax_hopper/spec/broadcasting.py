"""Between an array that is shared along an axis, with a size of 1, and one that has an entry for each place."""

import jax
import jax.numpy as jnp


def spread(array: jax.Array, like: jax.Array | jax.ShapeDtypeStruct) -> jax.Array:
    return jnp.broadcast_to(array, jnp.broadcast_shapes(array.shape, like.shape))


def sum_to(array: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
    axes = tuple(axis for axis, size in enumerate(like.shape) if size != array.shape[axis])
    return (array.sum(axes, keepdims=True) if axes else array).astype(like.dtype)
