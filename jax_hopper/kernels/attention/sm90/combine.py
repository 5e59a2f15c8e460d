"""The kernel that follows a forward pass to merge its splits, or to add sinks to packed heads."""

import math
from typing import Any

import jax
import triton
import triton.language as tl

from jax_hopper.kernels.attention import score, softmax
from jax_hopper.kernels.attention.lookups import look_up
from jax_hopper.kernels.attention.score import LN2, LOG2E
from jax_hopper.kernels.attention.sm90.config import tile_width
from jax_hopper.kernels.common.strided import Strided, divide
from jax_hopper.spec.attention.params import ForwardSpec, Saved, saved_types
from jax_hopper.toolchain import launch
from jax_hopper.toolchain.target import Target

_ELEMENTS = 4096  # That a CTA reads.
# From this exponent on, a sink becomes the shift, as a score does in `softmax.py`.
_HUGE = tl.constexpr(1024.0)


def combine(spec: ForwardSpec, target: Target, partial: Saved) -> dict[str, jax.Array]:
    """The last batch axis of `partial` has the splits."""
    inputs, score_fn = spec.inputs, score.function_of(spec.options, spec.inputs, spec.inputs.batch)
    splits, length, heads, size = partial.output.shape[-4:]
    slots, width = int(triton.next_power_of_2(splits)), tile_width(size)
    count, rows = math.prod(inputs.batch) * length * heads, max(_ELEMENTS // (slots * width), 1)
    unwritten: dict[str, Any] = {} if spec.with_remainder else {"remainder": None}
    return launch.launch(
        attention_combine_splits,
        target,
        ctas=triton.cdiv(count, rows),
        partial=partial,
        sinks=score_fn.sinks,
        unit_log2=score_fn.unit_log2,
        sizes=(count, length, heads, splits),
        outputs=saved_types(inputs, spec.with_remainder),
        **unwritten,
        TILE=(rows, slots, width),
        SIZE=size,
    )


@triton.jit
def attention_combine_splits(
    partial: Saved,
    sinks: Strided,
    unit_log2: tl.tensor,
    sizes: tl.tuple,
    log_sums: tl.tensor,
    shifts: tl.tensor,
    output: tl.tensor,
    remainder: tl.tensor,
    TILE: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """Tensors have three axes: rows of the output, splits and columns."""
    count, length, heads, splits = sizes
    row = tl.program_id(0) * TILE[0] + tl.arange(0, TILE[0])[:, None, None]
    split, column = tl.arange(0, TILE[1])[None, :, None], tl.arange(0, TILE[2])[None, None, :]
    rest, head = divide(tl.minimum(row, count - 1), heads)
    batch, position = divide(rest, length)
    first = (batch.to(tl.int64) * splits + split) * heads * length
    by_query = (first + position * heads + head) * SIZE + column
    means = tl.load(partial.output + by_query, (split < splits) & (column < SIZE), 0.0).to(tl.float32)
    if remainder is not None:
        means += tl.load(partial.remainder + by_query, (split < splits) & (column < SIZE), 0.0).to(tl.float32)
    own_sums = tl.load(partial.log_sums + first + head * length + position, split < splits, float("-inf"))
    own_shifts = tl.load(partial.shifts + first + head * length + position, split < splits, 0.0)
    shift = tl.max(tl.where(own_sums == float("-inf"), float("-inf"), own_shifts), 1, keep_dims=True)
    sink = tl.full(shift.shape, float("-inf"), tl.float32)
    if sinks is not None:
        sink = look_up(sinks, batch, head)
        shift = tl.where((sink - shift) * unit_log2 > _HUGE, sink, shift)
    shift = tl.where(shift == float("-inf"), 0.0, shift)
    logits = own_sums * LOG2E + (own_shifts - shift) * unit_log2
    state, weights, _ = softmax.update(((sink - shift) * unit_log2, 1.0, 0.0), logits, 1.0, AXIS=1)
    mean = tl.sum(means * weights, 1, keep_dims=True) / tl.where(state[1] == 0, 1.0, state[1])
    places, exist = row.to(tl.int64) * SIZE + column, (row < count) & (column < SIZE)
    rounded = mean.to(output.dtype.element_ty)
    tl.store(output + places, rounded, exist)
    if remainder is not None:
        tl.store(remainder + places, (mean - rounded.to(tl.float32)).to(remainder.dtype.element_ty), exist)
    by_head = (batch.to(tl.int64) * heads + head) * length + position
    tl.store(log_sums + by_head, state[2] * LN2 + tl.log(state[1]), row < count)
    tl.store(shifts + by_head, shift, row < count)
