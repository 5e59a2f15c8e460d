"""Divides the keys that a batch really sees evenly among the splits.

All sequences' steps are laid end to end and cut into equal ranges. A split has one CTA for each tile of rows. These
walk its range together, and so read whole tokens. Its result for a sequence goes to slot `sequence + split`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jax_hopper.kernels.attention import block_sparsity
from jax_hopper.kernels.common.strided import divide
from jax_hopper.spec.attention.params import Inputs, Options, lengths

# Idle steps that stand for the cost of starting a sequence. They also give an empty one its slot.
FIXED_COST = tl.constexpr(1)


class Bounds(NamedTuple):
    """For each sequence, a start and a stop for all of its queries together, and then for each."""

    table: Any
    sequences: int
    queries: int


def bounds(options: Options, inputs: Inputs) -> Bounds:
    """One array, so that XLA makes it in one pass, and once for all the layers that share their lengths."""
    batch, (queries, keys) = inputs.batch, lengths(options, inputs)
    start, stop = block_sparsity.key_ranges(options, inputs)
    first, last = start.min(-1), stop.max(-1)
    conditions = [] if inputs.mask is None else [inputs.mask != 0]
    if inputs.query_segments is not None and inputs.key_segments is not None:
        own = inputs.query_segments[..., None, :, None]
        conditions.append((own == inputs.key_segments[..., None, None, :]) & (own >= 0))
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
def steps(bounds: Bounds, sequence: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tensor:
    start, stop = extent(bounds, sequence)
    return tl.where(start < stop, (stop + BLOCK_N - 1) // BLOCK_N - start // BLOCK_N, 0)


@triton.jit
def locate(
    bounds: Bounds, split: tl.tensor, splits: tl.tensor, BLOCK_N: tl.constexpr, SEQUENCES: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The steps in a range, where this split's stops, the sequence in which it starts, and that one's first step."""
    sequences = tl.arange(0, SEQUENCES)
    costs = tl.where(sequences < bounds.sequences, FIXED_COST + steps(bounds, sequences, BLOCK_N), 0)
    total = tl.sum(costs)
    split_steps = divide(total + splits - 1, splits)[0]
    is_passed = (tl.cumsum(costs) <= split * split_steps) & (costs > 0)
    stop = tl.minimum((split + 1) * split_steps, total)
    return split_steps, stop, tl.sum(is_passed.to(tl.int32)), tl.sum(tl.where(is_passed, costs, 0))
