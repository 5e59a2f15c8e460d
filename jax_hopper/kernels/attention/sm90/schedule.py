"""What the host works out about the order and the length of a kernel's tiles."""

from typing import Any

import jax
from triton import cdiv

from jax_hopper.kernels.attention import block_mask, block_sparsity
from jax_hopper.kernels.attention.sm90.heuristics import LOCKSTEP_BUDGET
from jax_hopper.spec.attention.params import Inputs, Options, lengths
from jax_hopper.toolchain.target import Target

# Each half of the L2 cache keeps its own copy of what its SMs read, and outputs pass through it too.
L2_BUDGET = 12 << 20
_MOST_TILES = 2**30
# A larger last swizzle group of the backward pass loses more to misses in L2 than it evens out.
_LAST_GROUP_BUDGET = 64 << 20
# Float32 splits of dK and dV, each for so many heads, take no more memory than the queries do.
_FEWEST_HEADS_IN_A_SPLIT = 4


def schedule(
    counter: jax.Array, batch_heads: int, tiles: int, swizzle: int, last_tiles: int, mask: block_mask.BlockMask
) -> tuple[Any, ...]:
    """The fields of a `TileScheduler`, whose last group is the fewest swizzle groups that hold `last_tiles`."""
    if batch_heads * tiles > _MOST_TILES:
        raise ValueError(
            f"The hopper kernel counts up to {_MOST_TILES} tiles, got {batch_heads * tiles}. Split the batch."
        )
    if block_mask.is_even(mask):
        # Tiles of equal length need no LPT order, and share more of L2 without.
        return counter, batch_heads, tiles, 1, 1
    swizzle = max(1, min(swizzle, batch_heads))
    return counter, batch_heads, tiles, swizzle, min(swizzle * cdiv(last_tiles, swizzle * tiles), batch_heads)


def backward_head_splits(mask: block_mask.BlockMask, group: int, head_bytes: int) -> int:
    """Into how many splits to cut a GQA group, so that no causal tile is too long for the last swizzle group."""
    if mask.lists is not None or mask.right < mask.columns or block_mask.is_even(mask):
        return 1
    sizes = [
        heads_each for heads_each in range(group, _FEWEST_HEADS_IN_A_SPLIT - 1, -1) if group % heads_each == 0
    ] or [group]
    return group // next(
        (heads_each for heads_each in sizes if 2 * heads_each * head_bytes <= LOCKSTEP_BUDGET), sizes[-1]
    )


def backward_swizzles(target: Target, tiles: int, heads_each: int, head_bytes: int) -> tuple[int, int]:
    """The `swizzle` and `last_tiles` for heads of so many `tiles`, which each step through `heads_each` query heads."""
    group_bytes = heads_each * head_bytes
    swizzle = L2_BUDGET // group_bytes
    # Taken singly, heads with so many long tiles end more unevenly than the last group can make up for.
    if heads_each > 1 and 3 * tiles >= target.multiprocessors and 2 * group_bytes <= LOCKSTEP_BUDGET:
        swizzle = max(swizzle, 2)
    # The mean causal tile is half as long as the longest.
    return swizzle, max(1, min(2 * target.multiprocessors, tiles * _LAST_GROUP_BUDGET // group_bytes))


def typical_span(options: Options, inputs: Inputs) -> int:
    """How many keys lie in the window of the middle query."""
    queries, keys = lengths(options, inputs)
    left, right = block_sparsity.window(options, queries, keys)
    return min(queries // 2 + right + 1, keys) - max(queries // 2 - left, 0)
