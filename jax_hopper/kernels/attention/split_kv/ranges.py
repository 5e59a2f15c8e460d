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
_FIXED_COST = tl.constexpr(1)


class Bounds(NamedTuple):
    """For each sequence, a start and a stop for all of its queries together, and then for each."""

    table: Any
    sequences: int
    queries: int


class Plan(NamedTuple):
    splits: int
    tiles: int  # Of rows, in each split.
    splits_each: int  # For a typical sequence.
    balanced: tl.constexpr | None  # At least the number of sequences, or None if each has `splits_each` of its own.


def plan(bounds: Bounds, tiles: int, most_steps: int, resident_ctas: int) -> Plan:
    sequences = bounds.sequences
    splits = max(1, min(resident_ctas // tiles, sequences * most_steps))
    # One sequence needs no balancing, and among very many the GPU's own scheduler sees to it.
    balanced = next((tl.constexpr(count) for count in (32, 256, 1024) if 1 < sequences <= count), None)
    splits_each = triton.cdiv(splits, sequences)
    return Plan(splits if balanced else sequences * splits_each, tiles, splits_each, balanced)


def unsplit(bounds: Bounds, tiles: int) -> Plan:
    return Plan(bounds.sequences, tiles, 1, None)


def launch_arguments(bounds: Bounds, plan: Plan, heads: int, size: int) -> dict[str, Any]:
    """A slot has each row's weighted sum of values, and then its row max and row sum."""
    is_balanced = plan.balanced is not None
    slots = (plan.splits + bounds.sequences * is_balanced, bounds.queries, heads)
    outputs = {
        "partial_sums": jax.ShapeDtypeStruct((*slots, size), jnp.float32),
        "partial_statistics": jax.ShapeDtypeStruct((*slots, 2), jnp.float32),
    }
    arguments = {"ctas": plan.splits * plan.tiles, "plan": plan, "outputs": outputs}
    if is_balanced:
        outputs["slot_ranges"] = jax.ShapeDtypeStruct((bounds.sequences, 2), jnp.int32)
    return arguments if is_balanced else arguments | {"slot_ranges": None}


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
def _steps(bounds: Bounds, sequence: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tensor:
    start, stop = extent(bounds, sequence)
    return tl.where(start < stop, (stop + BLOCK_N - 1) // BLOCK_N - start // BLOCK_N, 0)


@triton.jit
def locate(bounds: Bounds, plan: Plan, sequences: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tuple:
    """The steps in a range, where this CTA's stops, the sequence in which it starts, and that one's first step.

    `sequences` counts up to `plan.balanced`, in the caller's layout.
    """
    split = divide(tl.program_id(0), plan.tiles)[0]
    costs = tl.where(sequences < bounds.sequences, _FIXED_COST + _steps(bounds, sequences, BLOCK_N), 0)
    total = tl.sum(costs)
    split_steps = divide(total + plan.splits - 1, plan.splits)[0]
    is_passed = (tl.cumsum(costs) <= split * split_steps) & (costs > 0)
    stop = tl.minimum((split + 1) * split_steps, total)
    return split_steps, stop, tl.sum(is_passed.to(tl.int32)), tl.sum(tl.where(is_passed, costs, 0))


@triton.jit
def walk(
    bounds: Bounds,
    plan: Plan,
    located: tl.tuple,
    slot_ranges: tl.tensor,
    BLOCK_N: tl.constexpr,
    VISIT: tl.constexpr,
    arguments: tl.tuple,
    state: tl.tuple,
) -> tl.tuple:
    """For each sequence in this CTA's range: `state = VISIT(*arguments, state, tile, sequence, steps, slot)`.

    `steps` are a start and a stop, which may hold none. The slot must be written all the same.
    """
    split, tile = divide(tl.program_id(0), plan.tiles)
    if plan.balanced is None:
        sequence, rank = divide(split, plan.splits_each)
        steps = _steps(bounds, sequence, BLOCK_N)
        each = divide(steps + plan.splits_each - 1, plan.splits_each)[0]
        state = VISIT(*arguments, state, tile, sequence, (rank * each, tl.minimum((rank + 1) * each, steps)), split)
    else:
        each, stop, sequence, reached = located
        while reached < stop:
            steps = _steps(bounds, sequence, BLOCK_N)
            done = split * each - reached - _FIXED_COST
            own = tl.maximum(done, 0), tl.minimum(done + each, steps)
            state = VISIT(*arguments, state, tile, sequence, own, sequence + split)
            if (tile == 0) & (split * each <= reached):
                tl.store(slot_ranges + 2 * sequence, sequence + split)
                last = sequence + divide(reached + _FIXED_COST + steps - 1, each)[0]
                tl.store(slot_ranges + 2 * sequence + 1, last + 1)
            reached += _FIXED_COST + steps
            sequence += 1
    return state
