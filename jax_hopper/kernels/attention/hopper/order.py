"""What the host works out about the order and the length of a kernel's tiles."""

from typing import Any

import jax
from triton import cdiv

from jax_hopper.kernels.attention import blocks, visibility
from jax_hopper.kernels.attention.problem import Inputs, Options, lengths

# Each half of the L2 cache keeps its own copy of what its multiprocessors read, and outputs pass through it too.
L2_BUDGET = 12 << 20
_MOST_TILES = 2**30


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


def typical_span(options: Options, inputs: Inputs) -> int:
    """How many keys lie in the band of the middle query."""
    queries, keys = lengths(options, inputs)
    behind, ahead = blocks.reach(options, queries, keys)
    return min(queries // 2 + ahead + 1, keys) - max(queries // 2 - behind, 0)
