"""The kernel that combines a sequence's slots, and adds any sink."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jax_hopper.kernels.attention import results, score, softmax
from jax_hopper.kernels.attention.score import ScoreFunction
from jax_hopper.kernels.attention.split_kv.ranges import Plan
from jax_hopper.kernels.common.strided import divide
from jax_hopper.spec.attention.params import ForwardSpec, saved_types
from jax_hopper.toolchain.launch import launch
from jax_hopper.toolchain.target import Target

_MOST_CTAS = 32  # On an SM.


def combine(
    spec: ForwardSpec, target: Target, plan: Plan, score_fn: ScoreFunction, partial: dict[str, jax.Array]
) -> dict[str, jax.Array]:
    """`partial` is what a kernel with the plan's `launch_arguments` wrote."""
    inputs, saved = spec.inputs, saved_types(spec.inputs, False)
    *batch, length, heads, size = saved["output"].shape
    rows = math.prod(batch) * length * heads
    at_once, width = _tile(plan.splits_each, rows, size, target)
    slots: dict[str, Any] = {"slot_ranges": None, **partial}
    written = launch(
        attention_decode_combine,
        target,
        ctas=rows * triton.cdiv(size, width),
        **slots,
        score_fn=score_fn._replace(sinks=None, mod=None),
        sinks=None if score_fn.sinks is None else _with_strides(score_fn.sinks.base[..., 0, 0], inputs.batch),
        sizes=(length, heads, heads // inputs.key.shape[-2], plan.splits_each),
        outputs={name: saved[name] for name in ("output", "log_sums", "shifts")},
        warps=1,
        SIZE=size,
        WIDTH=width,
        SLOTS=at_once,
    )
    return results.with_residual(spec, written)


def _tile(slots: int, rows: int, size: int, target: Target) -> tuple[int, int]:
    """The slots and the columns that a warp takes at once. `slots` is typical of a sequence."""
    is_one_wave = rows * size <= 16 * _MOST_CTAS * target.multiprocessors
    at_once, most = (4, 128) if slots <= 8 else (32, 16) if is_one_wave else (8, 128)
    if slots <= 8 and size > 256 and rows > 4 * target.multiprocessors:
        # Starting so many CTAs would take longer than their work.
        at_once, most = 2 if slots <= 2 else 4, 512
    return at_once, min(most, int(triton.next_power_of_2(size)))


def _with_strides(sinks: jax.Array, batch: tuple[int, ...]) -> tuple[jax.Array, int, int]:
    """The divisions with which a `Strided` finds its sequence would show in a kernel as short as combine."""
    heads, is_shared = sinks.shape[-1], math.prod(sinks.shape[:-1]) == 1
    return sinks if is_shared else jnp.broadcast_to(sinks, (*batch, heads)), heads * (not is_shared), int(heads > 1)


@triton.jit
def attention_decode_combine(
    partial_sums: tl.tensor,
    partial_statistics: tl.tensor,
    slot_ranges: tl.tensor,
    score_fn: ScoreFunction,
    sinks: tl.tuple,
    sizes: tl.tuple,
    output: tl.tensor,
    log_sums: tl.tensor,
    shifts: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """A CTA makes `WIDTH` columns for one query of one head. `sinks` has its strides by sequence and by head."""
    length, heads, group, splits_each = sizes
    PARTS: tl.constexpr = (SIZE + WIDTH - 1) // WIDTH
    row, columns = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS * WIDTH + tl.arange(0, WIDTH)
    sequence, place = divide(row, length * heads)
    position, head = divide(place, heads)
    if slot_ranges is None:
        start, stop = sequence * splits_each, (sequence + 1) * splits_each
    else:
        start, stop = tl.load(slot_ranges + 2 * sequence), tl.load(slot_ranges + 2 * sequence + 1)
    row_max = float("-inf")
    if sinks is not None:
        row_max = tl.load(sinks[0] + sequence * sinks[1] + head * sinks[2])
    gain = score.output_gain(score_fn, sequence, divide(head, group)[0])
    row_sum, shift, acc = 1.0, 0.0, tl.zeros([WIDTH], tl.float32)
    for first in range(start, stop, SLOTS):
        slots = first + tl.arange(0, SLOTS)
        rows, exist = slots.to(tl.int64) * length * heads + place, slots < stop
        parts = tl.load(partial_sums + rows[:, None] * SIZE + columns, exist[:, None] & (columns < SIZE), 0.0)
        row_maxes = tl.load(partial_statistics + 2 * rows, exist, float("-inf"))
        row_sums = tl.load(partial_statistics + 2 * rows + 1, exist, 0.0)
        state, weights, rescale = softmax.update((row_max, row_sum, shift), row_maxes, score_fn.unit_log2, row_sums)
        row_max, row_sum, shift = state
        acc = acc * rescale + tl.sum(parts * weights[:, None], 0)
    acc *= gain / tl.where(row_sum == 0, 1.0, row_sum)
    tl.store(output + row.to(tl.int64) * SIZE + columns, acc.to(output.dtype.element_ty), columns < SIZE)
    if tl.program_id(0) % PARTS == 0:
        by_head = (sequence * heads + head).to(tl.int64) * length + position
        tl.store(log_sums + by_head, tl.log(row_sum))
        tl.store(shifts + by_head, shift)
