"""One step of the online softmax, for the plain Triton kernels."""

import triton
import triton.language as tl


@triton.jit
def update(
    state: tl.tuple, scores: tl.tensor, unit_log2: tl.tensor, counts: tl.tensor = None, LIFT: tl.constexpr = -0.0
) -> tuple[tl.tuple, tl.tensor, tl.tensor]:
    """Takes in scores along their last axis. Gives the new state, their weights, and what rescales earlier weights.

    The state is the row max and the row sum, which may keep that axis. A sink starts them at its score and 1; without
    one, the first step rescales that 1 to zero. A weight is summed `counts` times, and is `2**LIFT` too large.
    """
    row_max, row_sum = state
    KEEPS_AXIS: tl.constexpr = len(row_max.shape) == len(scores.shape)
    new_max = tl.maximum(row_max, tl.max(scores, -1, keep_dims=KEEPS_AXIS))
    new_shift = shift(new_max)
    rescale = tl.exp2((row_max - new_shift) * unit_log2)
    weights = tl.exp2((scores - (new_shift if KEEPS_AXIS else tl.expand_dims(new_shift, -1))) * unit_log2 + LIFT)
    counted = weights if counts is None else counts * weights
    return (new_max, row_sum * rescale + tl.sum(counted, -1, keep_dims=KEEPS_AXIS)), weights, rescale


@triton.jit
def shift(row_max: tl.tensor) -> tl.tensor:
    """What is subtracted from the scores. It is finite even in a row that has seen nothing."""
    return tl.where(row_max == float("-inf"), 0.0, row_max)
