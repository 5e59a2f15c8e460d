"""Keys that no query sees, and queries that see no key. Kernels read them as zeros.

They may hold NaN, as the unwritten slots of a cache do, and a weight of zero would not silence that.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jax_hopper.kernels.attention import block_sparsity
from jax_hopper.kernels.attention.summaries import Summary
from jax_hopper.spec.attention.params import Inputs, Options, is_by_token, is_decoding, lengths


def live_queries(summary: Summary, options: Options, inputs: Inputs) -> jax.Array | None:
    """[*batch, T] bools, or None if all are known to be live."""
    (queries, keys), (own, others) = lengths(options, inputs), _shown(summary, options, inputs)
    left, right = block_sparsity.window(options, queries, keys)
    if not (_has_traced_ranges(options, inputs) or right < 0 or queries > keys + left):
        return own
    start, stop = _ranges(options, inputs, own)
    if others is None:
        return start < stop
    shown = jnp.broadcast_to(others, (*others.shape[:-1], keys))
    before = jnp.cumulative_sum(shown, axis=-1, dtype=jnp.int32, include_initial=True)
    return jnp.take_along_axis(before, start, -1, mode="clip") < jnp.take_along_axis(before, stop, -1, mode="clip")


def live_keys(summary: Summary, options: Options, inputs: Inputs) -> jax.Array | None:
    """[*batch, S] bools, or None if all are known to be live."""
    (queries, keys), (others, own) = lengths(options, inputs), _shown(summary, options, inputs)
    left, right = block_sparsity.window(options, queries, keys)
    if not (_has_traced_ranges(options, inputs) or left < 0 or keys > queries + right):
        return own
    if others is None and not _ranges_may_leave_gaps(options, inputs):
        start, _, _, stop = block_sparsity.block_ranges(options, inputs, queries)
    else:
        start, stop = _ranges(options, inputs, others)
        if not _ranges_may_leave_gaps(options, inputs):
            start, stop = start.min(-1, keepdims=True), stop.max(-1, keepdims=True)
    return _both(_covered(start, stop, keys), own)


def with_live_scales(summary: Summary, options: Options, inputs: Inputs) -> Inputs:
    """A scale that a sequence's keys share is padding too, if all of them are. A pool's serves other sequences."""
    scales = {"key_scale": inputs.key_scale, "value_scale": inputs.value_scale}
    shared = {name: x for name, x in scales.items() if x is not None and not is_by_token(x)}
    if not shared or options.page_size or (live := live_keys(summary, options, inputs)) is None:
        return inputs
    return inputs.updated({name: jnp.where(live.any(-1)[..., None, None], x, 1) for name, x in shared.items()})


def may_have_gaps(options: Options, inputs: Inputs) -> bool:
    """Whether padding may lie between two live keys."""
    has_mask = any(x is not None for x in (inputs.mask, options.mask_mod, inputs.key_segments))
    return has_mask or _ranges_may_leave_gaps(options, inputs)


def _shown(summary: Summary, options: Options, inputs: Inputs) -> tuple[jax.Array | None, ...]:
    """The queries, and the keys, that no negative id, `mask` or `mask_mod` hides outright."""
    queries, keys = lengths(options, inputs)
    by_mask: list[jax.Array | None] = [None, None]
    if summary.packed is not None:
        by_mask = [
            summary.packed.by_query[..., :queries].any((-3, -2)),
            summary.packed.by_key[..., :keys].any((-3, -2)),
        ]
    elif inputs.mask is not None:
        by_mask = [(inputs.mask != 0).any((-3, axis)) for axis in (-1, -2)]
    if summary.blocks is not None:
        by_mask = list(map(_both, by_mask, (summary.blocks.queries, summary.blocks.keys)))
    by_id = (None if ids is None else ids >= 0 for ids in (inputs.query_segments, inputs.key_segments))
    return tuple(map(_both, by_mask, by_id))


def _has_traced_ranges(options: Options, inputs: Inputs) -> bool:
    """A mask alone cuts no range short."""
    has_window = options.window_left is not None or options.window_right is not None
    if not has_window:
        options, inputs = dataclasses.replace(options, mask_mod=None), inputs._replace(mask=None)
    return block_sparsity.is_traced(options, inputs)


def _ranges_may_leave_gaps(options: Options, inputs: Inputs) -> bool:
    """Those of a window follow on from each other, and a paged call has no others."""
    if inputs.query.shape[-3] == 1 or options.page_size is not None:
        return False
    is_cut_short = any(x is not None for x in (inputs.key_stop, inputs.query_segments, inputs.mask, options.mask_mod))
    return inputs.key_start is not None or (options.window_left is not None and is_cut_short)


def _ranges(options: Options, inputs: Inputs, shown: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    start, stop = block_sparsity.key_ranges(options, inputs)
    if shown is None:
        return start, stop
    return jnp.where(shown, start, lengths(options, inputs)[1]), jnp.where(shown, stop, 0)


def _covered(start: jax.Array, stop: jax.Array, keys: int) -> jax.Array:
    """Whether each key lies in any of the ranges along the last axis."""
    places = jnp.arange(keys, dtype=jnp.int32)
    if is_decoding(start.shape[-1], keys):
        return ((start[..., None] <= places) & (places < stop[..., None])).any(-2)

    @functools.partial(jnp.vectorize, signature="(t),(t)->(s)")
    def farthest_stops(start: jax.Array, stop: jax.Array) -> jax.Array:
        return jax.lax.cummax(jnp.zeros_like(places).at[start].max(stop, mode="drop"))

    return places < farthest_stops(start, stop)


def _both(first: jax.Array | None, second: jax.Array | None) -> jax.Array | None:
    return second if first is None else first if second is None else first & second
