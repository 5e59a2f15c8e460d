"""The backward pass's preprocess kernel, which gathers three numbers for each query."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jax_hopper.kernels.attention.score import LOG2E
from jax_hopper.kernels.common.strided import divide
from jax_hopper.spec.attention.params import BackwardSpec, Cotangents, Saved
from jax_hopper.toolchain import launch
from jax_hopper.toolchain.target import Target

PADDING = tl.constexpr(64)


class Statistics(NamedTuple):
    """Flat arrays by batch, head and query, with each head's queries padded to a multiple of `PADDING`.

    A weight is `exp2((score - shift) * unit_log2 - offset)`, and a logit's gradient is its weight times the
    excess of the weight's gradient over `delta`.
    """

    offsets: Any
    shifts: Any
    deltas: Any
    heads: int
    padded_length: int


class Preprocessed(NamedTuple):
    statistics: Statistics
    # A zero for a schedule to count in, for each batch-head index whether any shift is not zero, and from the next
    # multiple of eight bytes `more_zeros`.
    control: jax.Array


def preprocess(spec: BackwardSpec, target: Target, more_zeros: int = 0, rows: int = PADDING.value) -> Preprocessed:
    """For kernels that read so many `rows` at a time."""
    saved, cotangents, batch = spec.saved, spec.cotangents, spec.batch

    def whole(array: jax.Array) -> jax.Array:
        return jnp.broadcast_to(array, batch + array.shape[len(batch) :])

    length, heads, size = saved.output.shape[-3:]
    padded_length = length + -length % max(rows, PADDING.value)
    places = math.prod(batch) * heads * padded_length
    per_query = jax.ShapeDtypeStruct((places,), jnp.float32)
    results = launch.launch(
        attention_backward_preprocess,
        target,
        ctas=places // PADDING.value,
        saved=jax.tree.map(whole, saved),
        cotangents=jax.tree.map(whole, cotangents),
        sizes=(length, heads, padded_length),
        control=jnp.zeros(2 * (1 + math.prod(batch) * heads // 2) + more_zeros, jnp.int32),
        outputs={"offsets": per_query, "shifts": per_query, "deltas": per_query},
        updates=("control",),
        warps=8,
        SIZE=size,
        WIDTH=min(triton.next_power_of_2(size), 128),
    )
    statistics = Statistics(results["offsets"], results["shifts"], results["deltas"], heads, padded_length)
    return Preprocessed(statistics, results["control"])


@triton.jit
def attention_backward_preprocess(
    saved: Saved,
    cotangents: Cotangents,
    sizes: tl.tuple,
    control: tl.tensor,
    offsets: tl.tensor,
    shifts: tl.tensor,
    deltas: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    length, heads, padded_length = sizes
    # Neighbours take neighbouring heads, which lie side by side in memory. Going backwards leaves the first in L2.
    rest, head = divide(tl.num_programs(0) - 1 - tl.program_id(0), heads)
    batch, block = divide(rest, padded_length // PADDING)
    first = block * PADDING
    place = ((batch * heads + head).to(tl.int64) * (padded_length // PADDING) + block) * PADDING
    rows = tl.arange(0, PADDING)
    exists = first + rows < length
    by_query = (batch.to(tl.int64) * length + first + rows) * heads + head
    by_head = (batch * heads + head).to(tl.int64) * length + first + rows
    log_sum = tl.load(saved.log_sums + by_head, exists, float("-inf"))
    shift = tl.load(saved.shifts + by_head, exists, 0.0)
    delta = tl.zeros([PADDING], tl.float32)
    for column in tl.static_range(0, SIZE, WIDTH):
        columns = column + tl.arange(0, WIDTH)[None, :]
        at, inside = by_query[:, None] * SIZE + columns, exists[:, None] & (columns < SIZE)
        output = tl.load(saved.output + at, inside, 0.0).to(tl.float32)
        if saved.remainder is not None:
            output += tl.load(saved.remainder + at, inside, 0.0).to(tl.float32)
        output_grad = tl.load(cotangents.output_grad + at, inside, 0.0).to(tl.float32)
        # Past a length the output is zero, and its gradient may be NaN.
        delta += tl.sum(tl.where(output == 0, 0.0, output * output_grad), 1)
    if cotangents.residual_grad is not None:
        delta -= tl.load(cotangents.residual_grad + by_query, exists, 0.0)
    # An infinite offset gives no weight to a query that sees nothing, or that is only padding.
    sees_nothing = log_sum == float("-inf")
    tl.store(offsets + place + rows, tl.where(sees_nothing, float("inf"), log_sum * LOG2E))
    tl.store(deltas + place + rows, tl.where(sees_nothing, 0.0, delta))
    tl.store(shifts + place + rows, shift)
    tl.store(control + 1 + batch * heads + head + 0 * rows, 1, shift != 0)
