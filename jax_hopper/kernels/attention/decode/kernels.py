"""One kernel attends over each share of the keys, and a second merges what the shares made of each sequence.

A tile's rows are the queries of all the heads that share a key head, so each key is read once.
"""

import triton
import triton.language as tl

from jax_hopper.kernels.attention import scoring
from jax_hopper.kernels.attention.decode import shares
from jax_hopper.kernels.attention.decode.shares import Bounds
from jax_hopper.kernels.attention.portable import operands
from jax_hopper.kernels.attention.portable.operands import Operand, Tile
from jax_hopper.kernels.attention.positions import look_up
from jax_hopper.kernels.attention.scoring import Scoring
from jax_hopper.kernels.strided import Strided, address, divide


@triton.jit
def _in_float16(queries: Tile) -> tuple[Tile, tl.tensor]:
    """Rows over a power of two each, and those. Float8 widens to float16 in one instruction, unlike to bfloat16."""
    wide = queries.part.to(tl.float32)
    exponents = tl.max(tl.abs(wide), 1, keep_dims=True).to(tl.int32, bitcast=True) >> 23
    exponents = tl.minimum(tl.maximum(exponents - 14, 1), 240)
    scaled = wide * (254 - exponents << 23).to(tl.float32, bitcast=True)
    return Tile(scaled.to(tl.float16), queries.rows, queries.exist), (exponents << 23).to(tl.float32, bitcast=True)


@triton.jit
def attention_decode(
    query: Operand,
    key: Operand,
    value: Operand,
    bounds: Bounds,
    mask: Strided,
    segments: tl.tuple,
    rule: Scoring,
    lanes: tl.tuple,
    partial_sums: tl.tensor,
    partial_statistics: tl.tensor,
    gang_ranges: tl.tensor,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    PARTS: tl.constexpr,
    IN_FLOAT16: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    gang, lane = divide(tl.program_id(0), lanes[0])
    rest, key_head = divide(lane, key.heads)
    part, first_head = rest % PARTS, key_head * key.head_repeats
    positions, members = divide(rest // PARTS * ROWS + tl.arange(0, ROWS)[:, None], key.head_repeats)
    exist, positions, heads = positions < query.length, tl.minimum(positions, query.length - 1), first_head + members
    share, total, sequence, reached = shares.locate(bounds, gang, tl.num_programs(0) // lanes[0], KEYS)
    while reached < tl.minimum((gang + 1) * share, total):
        start, stop = shares.extent(bounds, sequence)
        cost = shares.cost(start, stop, KEYS)
        own_start, own_stop = shares.key_range(bounds, sequence, positions)
        queries = operands.load_rows(query, sequence, positions, heads, exist, part)
        factors = scoring.key_scale_of(rule, sequence, key_head)
        if IN_FLOAT16:
            queries, powers = _in_float16(queries)
            factors *= powers
        keys_at, values_at = (
            operands.between(key, sequence, first_head, start, stop),
            operands.between(value, sequence, first_head, start, stop),
        )
        top = tl.full([ROWS, 1], float("-inf"), tl.float32)
        weight_sum = tl.zeros([ROWS, 1], tl.float32)
        sums = tl.zeros([ROWS, value.width], tl.float32)
        done = gang * share - reached
        for step in range(tl.maximum(done, shares.TOLL), tl.minimum(done + share, cost)):
            first = (start // KEYS + step - shares.TOLL) * KEYS
            columns = first + tl.arange(0, KEYS)[None, :]
            keys = operands.load(key, keys_at, first, part, KEYS)
            values = operands.load(value, values_at, first, part, KEYS).part.to(queries.part.dtype)
            bias = scoring.load_bias(rule, sequence, heads, positions, columns)
            scores = scoring.scores(rule, sequence, operands.product(key, queries, keys, PRECISION) * factors, bias)[0]
            visible = (own_start <= columns) & (columns < own_stop) & (start <= columns) & (columns < stop)
            if mask is not None:
                places = address(mask, sequence, heads, positions, columns) + tl.zeros([ROWS, KEYS], tl.int32)
                visible &= tl.load(places, visible, 0.0).to(tl.float32) != 0
            if segments is not None:
                own = look_up(segments[0], sequence, 0, positions)
                visible &= (own == look_up(segments[1], sequence, 0, columns)) & (own >= 0)
            scores = tl.where(visible, scores, float("-inf"))
            new_top = tl.maximum(top, tl.max(scores, 1, keep_dims=True))
            shift = tl.where(new_top == float("-inf"), 0.0, new_top)
            decay = tl.exp2((top - shift) * rule.exponent_unit)
            weights = tl.exp2((scores - shift) * rule.exponent_unit)
            top, weight_sum = new_top, weight_sum * decay + tl.sum(weights, 1, keep_dims=True)
            if rule.dropout is not None:
                weights = tl.where(scoring.survives(rule.dropout, sequence, heads, positions, columns), weights, 0.0)
            sums = tl.dot(weights.to(values.dtype), values, sums * decay, input_precision=PRECISION)
        rows = ((sequence + gang).to(tl.int64) * query.length + positions) * query.heads + heads
        width = part * value.width + tl.arange(0, value.width)[None, :]
        tl.store(partial_sums + rows * value.size + width, sums, exist & (width < value.size))
        tl.store(partial_statistics + 2 * rows, top, exist & (part == 0))
        tl.store(partial_statistics + 2 * rows + 1, weight_sum, exist & (part == 0))
        if (lane == 0) & (done <= 0):
            tl.store(gang_ranges + 2 * sequence, gang)
            tl.store(gang_ranges + 2 * sequence + 1, (reached + cost - 1) // share + 1)
        reached += cost
        sequence += 1


@triton.jit
def attention_decode_merge(
    partial_sums: tl.tensor,
    partial_statistics: tl.tensor,
    gang_ranges: tl.tensor,
    rule: Scoring,
    sizes: tl.tuple,
    output: tl.tensor,
    log_sums: tl.tensor,
    shifts: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """A block makes `WIDTH` columns for one query of one head."""
    length, heads, group = sizes
    PARTS: tl.constexpr = (SIZE + WIDTH - 1) // WIDTH
    row, columns = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS * WIDTH + tl.arange(0, WIDTH)
    sequence, place = divide(row, length * heads)
    position, head = divide(place, heads)
    top = float("-inf")
    if rule.sinks is not None:
        top = look_up(rule.sinks, sequence, head)
    # The sink's weight. Without a sink it decays to zero in the first step.
    total, shift, sums = 1.0, 0.0, tl.zeros([WIDTH], tl.float32)
    stop = tl.load(gang_ranges + 2 * sequence + 1)
    for first in range(tl.load(gang_ranges + 2 * sequence), stop, SLOTS):
        gangs = first + tl.arange(0, SLOTS)
        rows = (sequence + gangs).to(tl.int64) * length * heads + place
        tops = tl.load(partial_statistics + 2 * rows, gangs < stop, float("-inf"))
        totals = tl.load(partial_statistics + 2 * rows + 1, gangs < stop, 0.0)
        parts = tl.load(partial_sums + rows[:, None] * SIZE + columns, (gangs < stop)[:, None] & (columns < SIZE), 0.0)
        new_top = tl.maximum(top, tl.max(tops))
        shift = tl.where(new_top == float("-inf"), 0.0, new_top)
        decay, weights = tl.exp2((top - shift) * rule.exponent_unit), tl.exp2((tops - shift) * rule.exponent_unit)
        top, total = new_top, total * decay + tl.sum(totals * weights)
        sums = sums * decay + tl.sum(parts * weights[:, None], 0)
    sums *= scoring.output_gain(rule, sequence, head // group) / tl.where(total == 0, 1.0, total)
    tl.store(output + row.to(tl.int64) * SIZE + columns, sums.to(output.dtype.element_ty), columns < SIZE)
    if tl.program_id(0) % PARTS == 0:
        by_head = (sequence * heads + head).to(tl.int64) * length + position
        tl.store(log_sums + by_head, tl.log(total))
        tl.store(shifts + by_head, shift)
