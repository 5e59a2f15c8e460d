"""Divides the keys that a batch really sees evenly among the GPU's blocks.

All sequences' steps are laid end to end and cut into equal shares. A gang of blocks, one for each tile of rows, walks
each share together, so that it reads whole tokens. What a gang makes of a sequence goes to slot `sequence + gang`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jax_hopper.kernels.attention import blocks
from jax_hopper.kernels.attention.problem import Inputs, Options, lengths

# Idle steps that stand for the cost of starting a sequence. They also give an empty one its slot.
TOLL = tl.constexpr(1)
_AT_ONCE = tl.constexpr(128)


class Bounds(NamedTuple):
    """For each sequence, a start and a stop for all of its queries together, and then for each."""

    table: Any
    sequences: int
    queries: int


def bounds(options: Options, inputs: Inputs) -> Bounds:
    """One array, so that XLA makes it in one pass, and once for all the layers that share their lengths."""
    batch, (queries, keys) = inputs.batch, lengths(options, inputs)
    start, stop = blocks.key_ranges(options, inputs)
    first, last = start.min(-1), stop.max(-1)
    conditions = [] if inputs.mask is None else [inputs.mask != 0]
    if inputs.query_segments is not None and inputs.key_segments is not None:
        conditions.append(inputs.query_segments[..., None, :, None] == inputs.key_segments[..., None, None, :])
    for seen in conditions:
        places = jnp.arange(keys, dtype=jnp.int32)
        first = jnp.maximum(first, jnp.where(seen, places, keys).min((-3, -2, -1)))
        last = jnp.minimum(last, jnp.where(seen, places + 1, 0).max((-3, -2, -1)))
    parts = [jnp.broadcast_to(x, (*batch, 1)) for x in (first[..., None], last[..., None])]
    parts += [jnp.broadcast_to(x, (*batch, queries)) for x in (start, stop)]
    table: jax.Array = jnp.concatenate(parts, -1).reshape(-1, 2 + 2 * queries)
    return Bounds(table, len(table), queries)


@triton.jit
def extent(bounds: Bounds, sequence: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    row, exists = bounds.table + sequence * (2 + 2 * bounds.queries), sequence < bounds.sequences
    return tl.load(row, exists, 0), tl.load(row + 1, exists, 0)


@triton.jit
def key_range(bounds: Bounds, sequence: tl.tensor, queries: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    places = bounds.table + sequence * (2 + 2 * bounds.queries) + 2 + queries
    return tl.load(places), tl.load(places + bounds.queries)


@triton.jit
def cost(start: tl.tensor, stop: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    return TOLL + tl.where(start < stop, (stop + KEYS - 1) // KEYS - start // KEYS, 0)


@triton.jit
def _costs(bounds: Bounds, first: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    sequences = first + tl.arange(0, _AT_ONCE)
    start, stop = extent(bounds, sequences)
    return tl.where(sequences < bounds.sequences, cost(start, stop, KEYS), 0)


@triton.jit
def locate(bounds: Bounds, gang: tl.tensor, gangs: tl.tensor, KEYS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The steps in a share, the steps in all, the sequence in which this gang's share begins, and that one's first."""
    total = 0
    for first in tl.range(0, bounds.sequences, _AT_ONCE, num_stages=1):
        total += tl.sum(_costs(bounds, first, KEYS))
    share = tl.cdiv(total, gangs)
    sequence, reached, before = 0, 0, 0
    for first in tl.range(0, bounds.sequences, _AT_ONCE, num_stages=1):
        costs = _costs(bounds, first, KEYS)
        is_passed = (before + tl.cumsum(costs) <= gang * share) & (costs > 0)
        sequence += tl.sum(is_passed.to(tl.int32))
        reached += tl.sum(tl.where(is_passed, costs, 0))
        before += tl.sum(costs)
    return share, total, sequence, reached
