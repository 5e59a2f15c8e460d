"""One step of the online softmax, for the plain Triton kernels."""

import triton
import triton.language as tl


@triton.jit
def update(
    state: tl.tuple,
    scores: tl.tensor,
    unit_log2: tl.tensor,
    counts: tl.tensor = None,
    LIFT: tl.constexpr = -0.0,
    AXIS: tl.constexpr = -1,
) -> tuple[tl.tuple, tl.tensor, tl.tensor]:
    """Takes in scores along an axis. Gives the new state, their weights, and what rescales earlier weights.

    The state is the row max, the row sum and the shift, which is a row max that is never -inf. It may keep that axis.
    A sink starts the first two at its score and 1. Without one, the first step rescales that 1 to zero.
    A weight is summed `counts` times, and is `2**LIFT` too large.
    """
    row_max, row_sum, _ = state
    KEEPS_AXIS: tl.constexpr = len(row_max.shape) == len(scores.shape)
    new_max = tl.maximum(row_max, tl.max(scores, AXIS, keep_dims=KEEPS_AXIS))
    shift = tl.where(new_max == float("-inf"), 0.0, new_max)
    rescale = tl.exp2((row_max - shift) * unit_log2)
    weights = tl.exp2((scores - (shift if KEEPS_AXIS else tl.expand_dims(shift, AXIS))) * unit_log2 + LIFT)
    counted = weights if counts is None else counts * weights
    return (new_max, row_sum * rescale + tl.sum(counted, AXIS, keep_dims=KEEPS_AXIS), shift), weights, rescale
