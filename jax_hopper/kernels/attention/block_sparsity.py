"""Sorts blocks of scores into empty, partial and full ones, for restrictions that are known only at run time."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from triton import cdiv

from jax_hopper.kernels.attention import dense_mask, mask_blocks
from jax_hopper.kernels.attention.summaries import Summary
from jax_hopper.spec.attention.params import Inputs, Options, lengths

_EMPTY, _PARTIAL, _FULL = dense_mask.EMPTY.value, dense_mask.PARTIAL.value, dense_mask.FULL.value


def window(options: Options, queries: int, keys: int) -> tuple[int, int]:
    """The window's left and right side, as numbers no larger than the sequences."""
    left = queries if options.window_left is None else max(-keys, min(options.window_left, queries))
    right = keys if options.window_right is None else max(-queries, min(options.window_right, keys))
    return left, right


def is_traced(options: Options, inputs: Inputs) -> bool:
    """Whether any restriction is known only at run time."""
    bounds = inputs.key_start, inputs.key_stop, inputs.query_length, inputs.key_length
    return any(x is not None for x in (*bounds, inputs.query_segments, inputs.mask, options.mask_mod))


def _is_windowed(options: Options, inputs: Inputs) -> bool:
    """Whether the ranges follow from a window, so that both of their ends rise. A paged call has no others."""
    return options.page_size is not None or (inputs.key_start is None and inputs.key_stop is None)


def key_stops(options: Options, inputs: Inputs) -> jax.Array | None:
    """Where each query's keys end, lengths included: [*batch, T]."""
    stops = [] if inputs.key_stop is None else [inputs.key_stop]
    if inputs.key_length is not None:
        stops.append(inputs.key_length[..., None])
    if inputs.query_length is not None:
        exists = jnp.arange(inputs.query.shape[-3], dtype=jnp.int32) < inputs.query_length[..., None]
        stops.append(exists.astype(jnp.int32) * lengths(options, inputs)[1])
    return functools.reduce(jnp.minimum, stops) if stops else None


def classify(summary: Summary, options: Options, inputs: Inputs, tile: tuple[int, int]) -> jax.Array:
    """The kind of each tile of queries by keys: [*batch, heads, query blocks, key blocks], broadcastable.

    A block may be called partial needlessly. One that overhangs the last key is never full.
    """
    kinds = [_by_ranges(options, inputs, tile)[..., None, :, :]]
    if inputs.query_segments is not None and inputs.key_segments is not None:
        kinds.append(_by_segments(inputs.query_segments, inputs.key_segments, tile)[..., None, :, :])
    kinds += [_by_mask(own.kinds, tile, kinds[0].shape[-2:]) for own in summary if own is not None]
    return functools.reduce(jnp.minimum, kinds)


def _kind(some: jax.Array, every: jax.Array) -> jax.Array:
    return jnp.where(some, _PARTIAL + every.astype(jnp.int32) * (_FULL - _PARTIAL), _EMPTY)


def _per_block(reduce: Callable[..., jax.Array], values: jax.Array, block: int) -> jax.Array:
    """Reduces the last axis by blocks, the last of which may be short."""
    return reduce(mask_blocks.in_blocks(values, block), -1)


def key_ranges(options: Options, inputs: Inputs) -> tuple[jax.Array, jax.Array]:
    """Each query's start and stop, by the window, the ranges and the lengths. If it sees nothing they are `S` and 0."""
    queries, keys = lengths(options, inputs)
    left, right = window(options, queries, keys)
    position = jnp.arange(queries, dtype=jnp.int32).reshape(*[1] * len(inputs.batch), -1)
    start, stop = jnp.maximum(position - left, 0), jnp.minimum(position + right + 1, keys)
    if inputs.key_start is not None:
        start = jnp.maximum(start, inputs.key_start)
    if (stops := key_stops(options, inputs)) is not None:
        stop = jnp.minimum(stop, stops)
    return jnp.where(start < stop, start, keys), jnp.where(start < stop, stop, 0)


def block_ranges(options: Options, inputs: Inputs, block: int) -> tuple[jax.Array, ...]:
    """Of the `key_ranges` in each block of queries: the least start, the most start, the least stop and the most."""
    if not _is_windowed(options, inputs):
        ranges = key_ranges(options, inputs)
        return tuple(_per_block(reduce, bound, block) for bound in ranges for reduce in (jnp.min, jnp.max))
    # The first and the last query bound the rest. Each reduction would be a launch.
    queries, keys = lengths(options, inputs)
    left, right = window(options, queries, keys)
    first = block * jnp.arange(cdiv(queries, block), dtype=jnp.int32).reshape(*[1] * len(inputs.batch), -1)
    end = jnp.minimum(first + block, queries)
    live_end = end if inputs.query_length is None else jnp.minimum(end, inputs.query_length[..., None])
    length = keys if inputs.key_length is None else jnp.minimum(keys, inputs.key_length[..., None])

    def bounds(position: jax.Array) -> list[jax.Array]:
        sides = (position - left, inputs.key_start, jnp.maximum), (position + right + 1, inputs.key_stop, jnp.minimum)
        return [
            own if given is None else tighter(own, jnp.take_along_axis(given, position, -1, mode="clip"))
            for own, given, tighter in sides
        ]

    first_start, first_stop = bounds(first)
    start, stop = jnp.maximum(first_start, 0), jnp.minimum(bounds(live_end - 1)[1], length)
    some = (start < stop) & (first < live_end) & (first_start < first_stop)
    least_stop = jnp.where(some & (live_end == end), jnp.minimum(first_stop, length), 0)
    return jnp.where(some, start, keys), jnp.maximum(bounds(end - 1)[0], 0), least_stop, jnp.where(some, stop, 0)


def _by_ranges(options: Options, inputs: Inputs, tile: tuple[int, int]) -> jax.Array:
    least_start, most_start, least_stop, most_stop = (x[..., None] for x in block_ranges(options, inputs, tile[0]))
    keys = lengths(options, inputs)[1]
    first = jnp.arange(cdiv(keys, tile[1]), dtype=jnp.int32) * tile[1]
    end = first + tile[1]
    return _kind((least_start < end) & (first < most_stop), (most_start <= first) & (end <= least_stop))


def _by_segments(query_ids: jax.Array, key_ids: jax.Array, tile: tuple[int, int]) -> jax.Array:
    """Blocks share no id if their ranges of ids are apart or, for ids in no order, if their remainders differ."""

    def sketch(ids: jax.Array, block: int, axis: int) -> list[jax.Array]:
        least = _per_block(jnp.min, jnp.where(ids < 0, jnp.iinfo(jnp.int32).max, ids), block)
        most = _per_block(jnp.max, ids, block)
        remainders = _per_block(jnp.bitwise_or.reduce, (ids >= 0).astype(jnp.int32) << ids % 31, block)
        return [jnp.expand_dims(x, axis) for x in (least, most, remainders, _per_block(jnp.min, ids, block) == most)]

    query_least, query_most, query_remainders, queries_alike = sketch(query_ids, tile[0], -1)
    key_least, key_most, key_remainders, keys_alike = sketch(key_ids, tile[1], -2)
    some = (query_least <= key_most) & (key_least <= query_most) & (query_remainders & key_remainders != 0)
    return _kind(some, queries_alike & keys_alike)


def _by_mask(kinds: jax.Array, tile: tuple[int, int], counts: tuple[int, ...]) -> jax.Array:
    """In slices, which XLA fuses. Each reduction or transposition would be a launch."""
    unit = dense_mask.BLOCK.value
    for axis, block, count in zip((kinds.ndim - 2, kinds.ndim - 1), tile, counts, strict=True):
        if kinds.shape[axis] > 1:
            kinds, each = jnp.repeat(kinds, cdiv(unit, block), axis), cdiv(block, unit)
            kinds = jnp.pad(kinds, [(0, -size % each * (at == axis)) for at, size in enumerate(kinds.shape)], "edge")
            parts = (jax.lax.slice_in_dim(kinds, first, count * each, each, axis) for first in range(each))
            kinds = functools.reduce(lambda one, other: jnp.where(one == other, one, _PARTIAL), parts)
    return kinds
