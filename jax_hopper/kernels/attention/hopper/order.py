"""What the host works out about the order and the length of a kernel's tiles."""

from typing import Any

import jax
from triton import cdiv

from jax_hopper.kernels.attention import blocks, visibility
from jax_hopper.kernels.attention.hopper.tiles import IN_STEP_BUDGET
from jax_hopper.kernels.attention.problem import Inputs, Options, lengths
from jax_hopper.toolchain.target import Target

# Each half of the L2 cache keeps its own copy of what its multiprocessors read, and outputs pass through it too.
L2_BUDGET = 12 << 20
_MOST_TILES = 2**30
# A larger last cohort of the backward pass loses more to misses in L2 than it evens out.
_FINALE_BUDGET = 64 << 20
# Float32 parts of the key gradients, each for so many heads, take no more memory than the queries do.
_FEWEST_SHARED_HEADS = 4


def schedule(
    counter: jax.Array, problems: int, length: int, cohort: int, last_tiles: int, view: visibility.Visibility
) -> tuple[Any, ...]:
    """The fields of a `Schedule`, whose finale is the fewest cohorts that hold `last_tiles`."""
    if problems * length > _MOST_TILES:
        raise ValueError(
            f"The hopper kernel counts up to {_MOST_TILES} tiles, got {problems * length}. Split the batch."
        )
    if visibility.is_even(view):
        # Tiles of equal length need no cohorts, and share more of L2 without.
        return counter, problems, length, 1, 1
    cohort = max(1, min(cohort, problems))
    return counter, problems, length, cohort, min(cohort * cdiv(last_tiles, cohort * length), problems)


def backward_parts(view: visibility.Visibility, group: int, head_bytes: int) -> int:
    """Among how many problems to share a key head's query heads, so that no causal tile is too long for the finale."""
    if view.lists is not None or view.ahead < view.columns or visibility.is_even(view):
        return 1
    shares = [share for share in range(group, _FEWEST_SHARED_HEADS - 1, -1) if group % share == 0] or [group]
    return group // next((share for share in shares if 2 * share * head_bytes <= IN_STEP_BUDGET), shares[-1])


def backward_cohorts(target: Target, length: int, share: int, head_bytes: int) -> tuple[int, int]:
    """The `cohort` and `last_tiles` for problems of `length` tiles, which each step through `share` heads."""
    problem_bytes = share * head_bytes
    cohort = L2_BUDGET // problem_bytes
    # Taken singly, problems with so many long tiles leave the GPU more ragged than a finale can mend.
    if share > 1 and 3 * length >= target.multiprocessors and 2 * problem_bytes <= IN_STEP_BUDGET:
        cohort = max(cohort, 2)
    # The mean causal tile is half as long as the longest.
    return cohort, max(1, min(2 * target.multiprocessors, length * _FINALE_BUDGET // problem_bytes))


def typical_span(options: Options, inputs: Inputs) -> int:
    """How many keys lie in the band of the middle query."""
    queries, keys = lengths(options, inputs)
    behind, ahead = blocks.reach(options, queries, keys)
    return min(queries // 2 + ahead + 1, keys) - max(queries // 2 - behind, 0)
