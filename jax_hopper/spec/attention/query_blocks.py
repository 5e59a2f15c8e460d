"""Takes plain attention through a block of queries at a time, so that its memory is linear in the lengths.

Block `i` of `n` has queries `i`, `i + n` and so on. A sequence that a mesh shards then stays sharded within each block.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

from jax_hopper.spec.attention.params import Inputs, Options, axes_of, is_differentiable, lengths
from jax_hopper.spec.precision import wide_type

type Arrays = Mapping[str, jax.Array]

# In a block: 256 MiB of float32, of which a derivative holds several arrays.
MOST_SCORES = 2**26
# Fewer would spend their time reading the keys, which take as much memory as their scores.
FEWEST_ROWS = 128


def mapped(function: Callable[..., Arrays], options: Options, inputs: Inputs, **per_query: jax.Array) -> Arrays:
    """`function(options, inputs, **per_query)`, which treats each query on its own. Arrays are named as results are."""
    if (rows := _rows(inputs)) is None:
        return function(options, inputs, **per_query)
    length = inputs.query.shape[-3]
    options, inputs = without_positions(options, inputs)
    arrays = {**inputs.given(), **per_query}
    own = {name: x for name, x in arrays.items() if "queries" in axes_of(name) and x.shape[_axis(name, x)] == length}
    # The blocks' gradients of what they share add up in its dtype.
    shared = {
        name: x.astype(wide_type(x.dtype)) if is_differentiable(name, x) else x
        for name, x in arrays.items()
        if name not in own
    }

    # Or every derivative would keep the scores of all the blocks.
    @jax.checkpoint
    def block(own: Arrays) -> Arrays:
        given = {name: x.astype(arrays[name].dtype) for name, x in shared.items()} | dict(own)
        others = {name: given.pop(name) for name in per_query}
        return function(options, Inputs.of(given), **others)

    even = length - length % rows
    first, rest = ({name: _cut(name, x, *span) for name, x in own.items()} for span in ((0, even), (even, length)))
    stacked = jax.lax.map(block, {name: _dealt(name, x, rows) for name, x in first.items()})
    results = {name: _gathered(name, x) for name, x in stacked.items()}
    if even == length:
        return results
    return {name: jnp.concatenate([results[name], x], _axis(name, x)) for name, x in block(rest).items()}


def _rows(inputs: Inputs) -> int | None:
    """Of a block, or None if the queries are too few for two, or their number is not known."""
    *_, length, heads, _ = inputs.query.shape
    scores_per_query = math.prod(inputs.batch) * heads * inputs.key.shape[-3]
    if jax.export.is_symbolic_dim(length) or jax.export.is_symbolic_dim(scores_per_query) or not scores_per_query:
        return None
    rows = 1 << max(MOST_SCORES // scores_per_query, FEWEST_ROWS).bit_length() - 1
    # JAX 0.11 has no `shard_shape` inside `shard_map`.
    sharding = jax.typeof(inputs.query).sharding
    rows += -rows % math.prod(sharding.mesh.shape[axis] for axis in jax.tree.leaves(sharding.spec[-3]))
    return rows if 2 * rows <= length else None


def without_positions(options: Options, inputs: Inputs, first: jax.Array | int = 0) -> tuple[Options, Inputs]:
    """For queries that will not know their places, which start at `first`: the window and the length become ranges."""
    queries = jax.lax.broadcasted_iota(jnp.int32, (*[1] * len(inputs.batch), inputs.query.shape[-3]), len(inputs.batch))
    queries += first
    start, stop, keys = inputs.key_start, inputs.key_stop, lengths(options, inputs)[1]
    if options.window_left is not None:
        start = jnp.maximum(0 if start is None else start, queries - options.window_left)
    if options.window_right is not None:
        stop = jnp.minimum(keys if stop is None else stop, queries + options.window_right + 1)
    if inputs.query_length is not None:
        stop = jnp.where(queries < inputs.query_length[..., None], keys if stop is None else stop, 0)
    inputs = inputs._replace(key_start=start, key_stop=stop, query_length=None)
    return dataclasses.replace(options, window_left=None, window_right=None), inputs


def _axis(name: str, array: jax.Array) -> int:
    return array.ndim - len(axes_of(name)) + axes_of(name).index("queries")


def _cut(name: str, array: jax.Array, start: int, stop: int) -> jax.Array:
    return jax.lax.slice_in_dim(array, start, stop, axis=_axis(name, array))


def _dealt(name: str, array: jax.Array, rows: int) -> jax.Array:
    axis = _axis(name, array)
    shape = (*array.shape[:axis], rows, array.shape[axis] // rows, *array.shape[axis + 1 :])
    return jnp.moveaxis(array.reshape(shape), axis + 1, 0)


def _gathered(name: str, stacked: jax.Array) -> jax.Array:
    axis = _axis(name, stacked) - 1
    return jax.lax.collapse(jnp.moveaxis(stacked, 0, axis + 1), axis, axis + 2)
