"""What the host works out about the order and the length of a kernel's tiles."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from triton import cdiv

from jax_hopper.kernels.attention import block_sparsity, splits
from jax_hopper.kernels.attention.sm90.config import LOCKSTEP_BUDGET, BackwardConfig
from jax_hopper.spec.attention.params import BackwardSpec, Spec, lengths
from jax_hopper.toolchain.target import Target

# Each half of the L2 cache keeps its own copy of what its SMs read, and outputs pass through it too.
L2_BUDGET = 12 << 20
_MOST_TILES = 2**30
# A larger last swizzle group of the backward pass loses more to misses in L2 than it evens out.
_LAST_GROUP_BUDGET = 64 << 20
# Float32 splits of dK and dV, each for so many heads, take no more memory than the queries do.
_FEWEST_HEADS_IN_A_SPLIT = 4


def _open_sides(spec: Spec) -> tuple[bool, bool]:
    """Whether every query is known to see all the keys to its left, and to its right."""
    queries, keys = lengths(spec.options, spec.inputs)
    left, right = block_sparsity.window(spec.options, queries, keys)
    return (False, False) if block_sparsity.is_traced(spec.options, spec.inputs) else (left >= queries, right >= keys)


def order(spec: Spec, batch_heads: int, tiles: int, swizzle: int, last_tiles: int) -> tuple[int, int, int, int]:
    """The sizes of a `TileScheduler`, whose last group is the fewest swizzle groups that hold `last_tiles`."""
    if (count := batch_heads * tiles) > _MOST_TILES:
        raise ValueError(f"The hopper kernel counts up to {_MOST_TILES} tiles, got {count}. Split the batch.")
    is_ordered = spec.options.reproducible and isinstance(spec, BackwardSpec)
    if all(_open_sides(spec)) and not is_ordered:
        # Tiles of equal length need no LPT order, and share more of L2 without.
        return batch_heads, tiles, 1, 1
    swizzle = max(1, min(swizzle, batch_heads))
    return batch_heads, tiles, swizzle, min(swizzle * cdiv(last_tiles, swizzle * tiles), batch_heads)


def for_queries(
    spec: Spec, target: Target, batch: tuple[int, ...], tiles: int, streamed: Sequence[jax.Array]
) -> dict[str, Any]:
    """Arguments of `launch`, for so many tiles of queries to a head. Each reads a head of the `streamed` arrays."""
    heads, key_heads = spec.inputs.query.shape[-2], spec.inputs.value.shape[-2]
    head_bytes = 2 * lengths(spec.options, spec.inputs)[1] * sum(x.shape[-1] for x in streamed)
    swizzle = max(1, L2_BUDGET // head_bytes) * (heads // key_heads)
    batch_heads = math.prod(batch) * heads
    sizes = order(spec, batch_heads, tiles, swizzle, splits.enough_tiles(target))
    ctas = min(batch_heads * tiles, target.multiprocessors)
    # A counter that is not updated is a constant, which takes no launch to zero.
    updates = ("schedule",) if batch_heads * tiles > ctas else ()
    rows = spec.inputs.ragged_rows
    counter = jnp.zeros(1, jnp.int32) if rows is None else _with_heads_in_use(rows[..., 0], batch, heads)
    return {"ctas": ctas, "schedule": (counter, *sizes), "updates": updates}


def _with_heads_in_use(first_rows: jax.Array, batch: tuple[int, ...], heads: int) -> jax.Array:
    """The counter, and then the batch-head indices up to the last chunk that has a row. One launch makes both."""
    is_used = jnp.broadcast_to(first_rows >= 0, batch).ravel()
    stops = jnp.where(is_used, heads * (1 + jnp.arange(len(is_used), dtype=jnp.int32)), 0)
    return (jnp.arange(2, dtype=jnp.int32)[:, None] * stops).max(1)


def causal_head_splits(spec: BackwardSpec, config: BackwardConfig) -> int:
    """Into how many splits to cut a GQA group, so that no causal tile is too long for the last swizzle group."""
    if _open_sides(spec) != (True, False):
        return 1
    group, head_bytes = spec.group_size, spec.inputs.query.shape[-3] * config.bytes_per_query
    sizes = [size for size in range(group, _FEWEST_HEADS_IN_A_SPLIT - 1, -1) if group % size == 0] or [group]
    return group // next((size for size in sizes if 2 * size * head_bytes <= LOCKSTEP_BUDGET), sizes[-1])


def backward_swizzles(spec: BackwardSpec, target: Target, config: BackwardConfig, tiles: int) -> tuple[int, int]:
    """The `swizzle` and `last_tiles`, for so many `tiles` to a head."""
    clusters, heads_each = target.multiprocessors // config.ctas, spec.group_size // config.head_splits
    group_bytes = heads_each * spec.inputs.query.shape[-3] * config.bytes_per_query
    swizzle = L2_BUDGET // group_bytes
    # Taken singly, heads with so many long tiles end more unevenly than the last group can make up for.
    if heads_each > 1 and 3 * tiles >= clusters and 2 * group_bytes <= LOCKSTEP_BUDGET:
        swizzle = max(swizzle, 2)
    if config.orders_dq:
        # A tile must trail the one before by two or three steps, and the other heads' tiles fill that time.
        queries, keys = lengths(spec.options, spec.inputs)
        steps = heads_each * cdiv(max(typical_span(spec), 1) * queries, keys * config.block_m)
        swizzle = max(swizzle, round((1 + config.ctas) * clusters / steps))
    # The mean causal tile is half as long as the longest.
    return swizzle, max(1, min(2 * clusters, tiles * _LAST_GROUP_BUDGET // group_bytes))


def typical_span(spec: Spec) -> int:
    """How many keys lie in the window of the middle query."""
    queries, keys = lengths(spec.options, spec.inputs)
    left, right = block_sparsity.window(spec.options, queries, keys)
    return min(queries // 2 + right + 1, keys) - max(queries // 2 - left, 0)
