"""Split-KV decoding: one kernel attends over each split of the keys, and a second combines a sequence's splits.

GQA is packed: a tile's rows are the queries of all the heads that share a key head, so each key is read once.
Combining in the first kernel would need zeroed counters, and so a second launch all the same.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from jax_hopper.kernels.attention import pointers, score, softmax
from jax_hopper.kernels.attention.decode import split_ranges
from jax_hopper.kernels.attention.decode.split_ranges import FIXED_COST, Bounds
from jax_hopper.kernels.attention.lookups import look_up
from jax_hopper.kernels.attention.pointers import LoadedTile, PointerOperand
from jax_hopper.kernels.attention.score import ScoreFunction
from jax_hopper.kernels.common.strided import Strided, address, divide


class DecodeParams(NamedTuple):
    query: PointerOperand
    key: PointerOperand
    value: PointerOperand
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
    exponents = tl.max(tl.abs(wide), 1, keep_dims=True).to(tl.int32, bitcast=True) >> 23
    exponents = tl.minimum(tl.maximum(exponents - 14, 1), 240)
    scaled = wide * (254 - exponents << 23).to(tl.float32, bitcast=True)
    narrow = LoadedTile(scaled.to(tl.float16), queries.rows, queries.exist, None)
    return narrow, (exponents << 23).to(tl.float32, bitcast=True)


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
    params: DecodeParams, tile: tl.tensor, sequence: tl.tensor, steps: tl.tuple, slot: tl.tensor, partial: tl.tuple
) -> None:
    """Takes the `steps` of a sequence for one tile of rows, and stores their accumulator, row max and row sum."""
    rest, key_head = divide(tile, params.key.heads)
    part, first_head = rest % params.parts, key_head * params.key.group_size
    packed = rest // params.parts * params.block_m + tl.arange(0, params.block_m)[:, None]
    positions, in_group = divide(packed, params.key.group_size)
    exist, heads = positions < params.query.length, first_head + in_group
    positions = tl.minimum(positions, params.query.length - 1)
    start, stop = split_ranges.extent(params.bounds, sequence)
    own_start, own_stop = split_ranges.key_range(params.bounds, sequence, positions)
    own_start, own_stop = tl.maximum(own_start, start), tl.minimum(own_stop, stop)
    queries = pointers.load_rows(params.query, sequence, positions, heads, exist, part)
    scale, factors = score.scale_of(params.score_fn, sequence), score.key_scale_of(params.score_fn, sequence, key_head)
    if params.in_float16:
        queries, powers = _in_float16(queries)
        factors *= powers
    # Weights are raised to the top of float16's range, which is far narrower than that of bfloat16.
    LIFT: tl.constexpr = 15.0 if params.in_float16 else -0.0
    keys_at = pointers.between(params.key, sequence, first_head, start, stop)
    values_at = pointers.between(params.value, sequence, first_head, start, stop)
    row_max = tl.full([params.block_m, 1], float("-inf"), tl.float32)
    row_sum = tl.zeros([params.block_m, 1], tl.float32)
    acc = tl.zeros([params.block_m, params.value.width], tl.float32)
    for step in range(steps[0], steps[1]):
        first = (start // params.block_n + step) * params.block_n
        columns = first + tl.arange(0, params.block_n)[None, :]
        # What is read once must not push the code, the bounds and the page table out of L2.
        keys = pointers.load(params.key, keys_at, first, part, params.block_n, EVICTION="evict_first")
        values = pointers.load(params.value, values_at, first, part, params.block_n, EVICTION="evict_first")
        values = values.part.to(queries.part.dtype)
        place = (sequence, heads, positions, columns)
        bias = score.load_bias(params.score_fn, *place)
        products = pointers.product(params.key, queries, keys, params.precision) * factors
        visible = _allowed(params, place, (own_start <= columns) & (columns < own_stop))
        scores = score.modified(params.score_fn, place, score.apply(params.score_fn, scale, products, bias)[0])
        scores = tl.where(visible, scores, float("-inf"))
        state, weights, rescale = softmax.update((row_max, row_sum, 0.0), scores, params.score_fn.unit_log2, LIFT=LIFT)
        row_max, row_sum = state[:2]
        if params.score_fn.dropout is not None:
            weights = tl.where(score.is_kept(params.score_fn.dropout, *place), weights, 0.0)
        acc = tl.dot(weights.to(values.dtype), values, acc * rescale, input_precision=params.precision)
    rows = (slot.to(tl.int64) * params.query.length + positions) * params.query.heads + heads
    width = part * params.value.width + tl.arange(0, params.value.width)[None, :]
    tl.store(partial[0] + rows * params.value.size + width, acc * 2.0**-LIFT, exist & (width < params.value.size))
    tl.store(partial[1] + 2 * rows, row_max, exist & (part == 0))
    tl.store(partial[1] + 2 * rows + 1, row_sum * 2.0**-LIFT, exist & (part == 0))


@triton.jit
def attention_decode(
    params: DecodeParams,
    grid_sizes: tl.tuple,
    partial_sums: tl.tensor,
    partial_statistics: tl.tensor,
    slot_ranges: tl.tensor,
    SEQUENCES: tl.constexpr,
) -> None:
    """`SEQUENCES` is at least their number, or None if each has equally many splits of its own."""
    splits, tile_count, splits_each = grid_sizes
    split, tile = divide(tl.program_id(0), tile_count)
    if SEQUENCES is None:
        sequence, rank = divide(split, splits_each)
        steps = split_ranges.steps(params.bounds, sequence, params.block_n)
        each = divide(steps + splits_each - 1, splits_each)[0]
        own = rank * each, tl.minimum((rank + 1) * each, steps)
        _attend(params, tile, sequence, own, split, (partial_sums, partial_statistics))
    else:
        each, stop, sequence, reached = split_ranges.locate(params.bounds, split, splits, params.block_n, SEQUENCES)
        while reached < stop:
            steps = split_ranges.steps(params.bounds, sequence, params.block_n)
            done = split * each - reached - FIXED_COST
            own = tl.maximum(done, 0), tl.minimum(done + each, steps)
            _attend(params, tile, sequence, own, sequence + split, (partial_sums, partial_statistics))
            if (tile == 0) & (split * each <= reached):
                tl.store(slot_ranges + 2 * sequence, sequence + split)
                last = sequence + divide(reached + FIXED_COST + steps - 1, each)[0]
                tl.store(slot_ranges + 2 * sequence + 1, last + 1)
            reached += FIXED_COST + steps
            sequence += 1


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
