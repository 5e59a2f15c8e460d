"""Keys that no query sees, and queries that see no key. Kernels read them as zeros.

They may hold NaN, as the unwritten slots of a cache do, and a weight of zero would not silence that.
"""

import functools

import jax
import jax.numpy as jnp

from jax_hopper.kernels.attention import blocks, dense_mask
from jax_hopper.kernels.attention.problem import Inputs, Options, is_decoding, lengths
from jax_hopper.toolchain.target import Target


def live_queries(target: Target, options: Options, inputs: Inputs) -> jax.Array | None:
    """[*batch, T] bools, or None if all are known to be live."""
    (queries, keys), conditions = lengths(options, inputs), []
    behind, ahead = blocks.reach(options, queries, keys)
    if _has_traced_ranges(inputs) or ahead < 0 or queries > keys + behind:
        conditions.append(jnp.less(*_ranges(options, inputs)))
    if inputs.mask is not None:
        conditions.append(dense_mask.pack(target, inputs.mask).by_query[..., :queries].any((-3, -2)))
    return _all(conditions)


def live_keys(target: Target, options: Options, inputs: Inputs) -> jax.Array | None:
    """[*batch, S] bools, or None if all are known to be live."""
    (queries, keys), conditions = lengths(options, inputs), []
    behind, ahead = blocks.reach(options, queries, keys)
    if _has_traced_ranges(inputs) or behind < 0 or keys > queries + ahead:
        start, stop = _ranges(options, inputs)
        if not _ranges_may_leave_gaps(options, inputs):
            start, stop = start.min(-1, keepdims=True), stop.max(-1, keepdims=True)
        conditions.append(_covered(start, stop, keys))
    if inputs.key_segments is not None:
        conditions.append(inputs.key_segments >= 0)
    if inputs.mask is not None:
        # A packed mask is quicker to read, but decoding makes none.
        words = inputs.mask if is_decoding(queries, keys) else dense_mask.pack(target, inputs.mask).by_key[..., :keys]
        conditions.append((words != 0).any((-3, -2)))
    return _all(conditions)


def may_have_gaps(options: Options, inputs: Inputs) -> bool:
    """Whether padding may lie between two live keys."""
    return inputs.mask is not None or inputs.key_segments is not None or _ranges_may_leave_gaps(options, inputs)


def _has_traced_ranges(inputs: Inputs) -> bool:
    bounds = inputs.key_start, inputs.key_stop, inputs.query_length, inputs.key_length, inputs.query_segments
    return any(bound is not None for bound in bounds)


def _ranges_may_leave_gaps(options: Options, inputs: Inputs) -> bool:
    """Those of a band follow on from each other, and a paged call has no others."""
    if inputs.query.shape[-3] == 1 or options.page_size is not None:
        return False
    is_cut_short = inputs.key_stop is not None or inputs.query_segments is not None
    return inputs.key_start is not None or (options.behind is not None and is_cut_short)


def _ranges(options: Options, inputs: Inputs) -> tuple[jax.Array, jax.Array]:
    start, stop = blocks.key_ranges(options, inputs)
    if inputs.query_segments is None:
        return start, stop
    exists = inputs.query_segments >= 0
    return jnp.where(exists, start, lengths(options, inputs)[1]), jnp.where(exists, stop, 0)


def _covered(start: jax.Array, stop: jax.Array, keys: int) -> jax.Array:
    """Whether each key lies in any of the ranges along the last axis."""
    places = jnp.arange(keys, dtype=jnp.int32)
    if is_decoding(start.shape[-1], keys):
        return ((start[..., None] <= places) & (places < stop[..., None])).any(-2)

    @functools.partial(jnp.vectorize, signature="(t),(t)->(s)")
    def farthest_stops(start: jax.Array, stop: jax.Array) -> jax.Array:
        return jax.lax.cummax(jnp.zeros_like(places).at[start].max(stop, mode="drop"))

    return places < farthest_stops(start, stop)


def _all(conditions: list[jax.Array]) -> jax.Array | None:
    return functools.reduce(jnp.logical_and, conditions) if conditions else None
