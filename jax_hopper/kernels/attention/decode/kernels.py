"""The decode kernel, which attends over each split of the keys.

GQA is packed: a tile's rows are the queries of all the heads that share a key head, so each key is read once.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from jax_hopper.kernels.attention import pointers, score, softmax
from jax_hopper.kernels.attention.lookups import look_up
from jax_hopper.kernels.attention.pointers import LoadedTile, PointerOperand
from jax_hopper.kernels.attention.score import ScoreFunction
from jax_hopper.kernels.attention.split_kv import ranges
from jax_hopper.kernels.attention.split_kv.ranges import Bounds, Plan
from jax_hopper.kernels.common import intrinsics
from jax_hopper.kernels.common.strided import Strided, address, divide


class DecodeParams(NamedTuple):
    query: PointerOperand
    key: PointerOperand
    value: PointerOperand
    # The value with half the columns, if it is read as int16. Bytes would be transposed one by one.
    pairs: PointerOperand | None
    scales: pointers.TokenScales
    bounds: Bounds
    dense_mask: Strided | None
    segments: tuple[Strided, Strided] | None
    score_fn: ScoreFunction
    block_m: tl.constexpr
    block_n: tl.constexpr
    parts: tl.constexpr
    in_float16: tl.constexpr
    precision: tl.constexpr


@triton.jit
def _in_float16(queries: LoadedTile) -> tuple[LoadedTile, tl.tensor]:
    """Rows over a power of two each, and those. Float8 widens to float16 in one instruction, unlike to bfloat16."""
    wide = queries.part.to(tl.float32)
    powers, inverses = score.float16_powers(tl.max(tl.abs(wide), 1, keep_dims=True))
    return LoadedTile((wide * inverses).to(tl.float16), queries.rows, queries.exist, None), powers


@triton.jit
def _allowed(params: DecodeParams, place: tl.tuple, visible: tl.tensor) -> tl.tensor:
    sequence, heads, positions, columns = place
    if params.dense_mask is not None:
        places = address(params.dense_mask, sequence, heads, positions, columns) + tl.zeros(visible.shape, tl.int32)
        visible &= tl.load(places, visible, 0.0).to(tl.float32) != 0
    if params.segments is not None:
        own = look_up(params.segments[0], sequence, 0, positions)
        visible &= (own == look_up(params.segments[1], sequence, 0, columns)) & (own >= 0)
    return visible


@triton.jit
def _attend(
    params: DecodeParams,
    partial: tl.tuple,
    _: tl.tuple,
    tile: tl.tensor,
    sequence: tl.tensor,
    steps: tl.tuple,
    slot: tl.tensor,
) -> tl.tuple:
    """Takes the `steps` of a sequence for one tile of rows, and stores their accumulator, row max and row sum."""
    rest, key_head = divide(tile, params.key.heads)
    part, first_head = rest % params.parts, key_head * params.key.group_size
    packed = rest // params.parts * params.block_m + tl.arange(0, params.block_m)[:, None]
    positions, in_group = divide(packed, params.key.group_size)
    exist, heads = positions < params.query.length, first_head + in_group
    positions = tl.minimum(positions, params.query.length - 1)
    start, stop = ranges.extent(params.bounds, sequence)
    own_start, own_stop = ranges.key_range(params.bounds, sequence, positions)
    own_start, own_stop = tl.maximum(own_start, start), tl.minimum(own_stop, stop)
    queries = pointers.load_rows(params.query, sequence, positions, heads, exist, part)
    scale, factors = score.scale_of(params.score_fn, sequence), score.key_scale_of(params.score_fn, sequence, key_head)
    if params.in_float16:
        queries, powers = _in_float16(queries)
        factors *= powers
    # Weights are raised to the top of float16's range, which is far narrower than that of bfloat16 or of the scales.
    IS_SCALED: tl.constexpr = params.scales.value is not None
    LIFT: tl.constexpr = 15.0 if queries.part.dtype == tl.float16 and (IS_SCALED or params.in_float16) else -0.0
    keys_at = pointers.between(params.key, sequence, first_head, start, stop)
    values_at = pointers.between(params.value, sequence, first_head, start, stop)
    row_max = tl.full([params.block_m, 1], float("-inf"), tl.float32)
    row_sum = tl.zeros([params.block_m, 1], tl.float32)
    acc = tl.zeros([params.block_m, params.value.width if params.pairs is None else params.pairs.width], tl.float32)
    if params.pairs is not None:
        odd, values_at = tl.zeros_like(acc), (values_at[0].to(tl.pointer_type(tl.int16)),) + values_at[1:]
    if IS_SCALED:
        # The sums are in units of the largest scale so far, which keeps the scaled weights in float16's range.
        largest = tl.full([1, 1], score.LEAST_SCALE, tl.float32)
    for step in range(steps[0], steps[1]):
        first = (start // params.block_n + step) * params.block_n
        columns = first + tl.arange(0, params.block_n)[None, :]
        # What is read once must not push the code, the bounds and the page table out of L2.
        keys = pointers.load(params.key, keys_at, first, part, params.block_n, EVICTION="evict_first")
        if params.pairs is None:
            values = pointers.load(params.value, values_at, first, part, params.block_n, EVICTION="evict_first")
            values = values.part.to(queries.part.dtype)
        else:
            pairs = pointers.load(params.pairs, values_at, first, part, params.block_n, EVICTION="evict_first")
            values, others = intrinsics.widen_pairs(pairs.part, params.value.base.dtype.element_ty)
        place, of_scales = (sequence, heads, positions, columns), (sequence, first_head, start, stop)
        bias = score.load_bias(params.score_fn, *place)
        products = pointers.product(params.key, queries, keys, params.precision) * factors
        if params.scales.key is not None:
            products *= pointers.load_scales_as_row(params.scales.key, of_scales, first, params.block_n)
        visible = _allowed(params, place, (own_start <= columns) & (columns < own_stop))
        scores = score.modified(params.score_fn, place, score.apply(params.score_fn, scale, products, bias)[0])
        scores = tl.where(visible, scores, float("-inf"))
        state, weights, rescale = softmax.update((row_max, row_sum, 0.0), scores, params.score_fn.unit_log2, LIFT=LIFT)
        row_max, row_sum = state[:2]
        if params.score_fn.dropout is not None:
            weights = tl.where(score.is_kept(params.score_fn.dropout, *place), weights, 0.0)
        if IS_SCALED:
            scales = pointers.load_scales_as_row(params.scales.value, of_scales, first, params.block_n)
            earlier, largest = largest, tl.maximum(largest, tl.max(tl.abs(scales), 1, keep_dims=True))
            inverse = 1.0 / largest
            weights *= scales * inverse
            rescale *= tl.where(earlier == largest, 1.0, earlier * inverse)
        acc = tl.dot(weights.to(values.dtype), values, acc * rescale, input_precision=params.precision)
        if params.pairs is not None:
            odd = tl.dot(weights.to(others.dtype), others, odd * rescale)
    if params.pairs is not None:
        acc = tl.interleave(acc, odd)
    rows = (slot.to(tl.int64) * params.query.length + positions) * params.query.heads + heads
    width = part * params.value.width + tl.arange(0, params.value.width)[None, :]
    sums = acc * 2.0**-LIFT * largest if IS_SCALED else acc * 2.0**-LIFT
    tl.store(partial[0] + rows * params.value.size + width, sums, exist & (width < params.value.size))
    tl.store(partial[1] + 2 * rows, row_max, exist & (part == 0))
    tl.store(partial[1] + 2 * rows + 1, row_sum * 2.0**-LIFT, exist & (part == 0))
    return ()


@triton.jit
def attention_decode(
    params: DecodeParams, plan: Plan, partial_sums: tl.tensor, partial_statistics: tl.tensor, slot_ranges: tl.tensor
) -> None:
    located: tl.tuple = ()
    if plan.balanced is not None:
        located = ranges.locate(params.bounds, plan, tl.arange(0, plan.balanced), params.block_n)
    partial = partial_sums, partial_statistics
    ranges.walk(params.bounds, plan, located, slot_ranges, params.block_n, _attend, (params, partial), ())
