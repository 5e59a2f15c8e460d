"""One kernel attends over each share of the keys, and a second merges what the shares made of each sequence.

A tile's rows are the queries of all the heads that share a key head, so each key is read once.
"""

from typing import NamedTuple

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


class Call(NamedTuple):
    query: Operand
    key: Operand
    value: Operand
    bounds: Bounds
    mask: Strided | None
    segments: tuple[Strided, Strided] | None
    rule: Scoring
    rows: tl.constexpr
    keys: tl.constexpr
    parts: tl.constexpr
    in_float16: tl.constexpr
    precision: tl.constexpr


@triton.jit
def _in_float16(queries: Tile) -> tuple[Tile, tl.tensor]:
    """Rows over a power of two each, and those. Float8 widens to float16 in one instruction, unlike to bfloat16."""
    wide = queries.part.to(tl.float32)
    exponents = tl.max(tl.abs(wide), 1, keep_dims=True).to(tl.int32, bitcast=True) >> 23
    exponents = tl.minimum(tl.maximum(exponents - 14, 1), 240)
    scaled = wide * (254 - exponents << 23).to(tl.float32, bitcast=True)
    return Tile(scaled.to(tl.float16), queries.rows, queries.exist), (exponents << 23).to(tl.float32, bitcast=True)


@triton.jit
def _allowed(
    call: Call, sequence: tl.tensor, heads: tl.tensor, positions: tl.tensor, columns: tl.tensor, visible: tl.tensor
) -> tl.tensor:
    if call.mask is not None:
        places = address(call.mask, sequence, heads, positions, columns) + tl.zeros(visible.shape, tl.int32)
        visible &= tl.load(places, visible, 0.0).to(tl.float32) != 0
    if call.segments is not None:
        own = look_up(call.segments[0], sequence, 0, positions)
        visible &= (own == look_up(call.segments[1], sequence, 0, columns)) & (own >= 0)
    return visible


@triton.jit
def _attend(
    call: Call, lane: tl.tensor, sequence: tl.tensor, steps: tl.tuple, slot: tl.tensor, partial: tl.tuple
) -> None:
    """Takes the `steps` of a sequence for one tile of rows, and stores their sums, top scores and total weights."""
    rest, key_head = divide(lane, call.key.heads)
    part, first_head = rest % call.parts, key_head * call.key.head_repeats
    positions, members = divide(
        rest // call.parts * call.rows + tl.arange(0, call.rows)[:, None], call.key.head_repeats
    )
    exist, heads = positions < call.query.length, first_head + members
    positions = tl.minimum(positions, call.query.length - 1)
    start, stop = shares.extent(call.bounds, sequence)
    own_start, own_stop = shares.key_range(call.bounds, sequence, positions)
    own_start, own_stop = tl.maximum(own_start, start), tl.minimum(own_stop, stop)
    queries = operands.load_rows(call.query, sequence, positions, heads, exist, part)
    factors = scoring.key_scale_of(call.rule, sequence, key_head)
    if call.in_float16:
        queries, powers = _in_float16(queries)
        factors *= powers
    # Weights are raised to the top of float16's range, which is far narrower than that of bfloat16.
    LIFT: tl.constexpr = 15.0 if call.in_float16 else -0.0
    keys_at = operands.between(call.key, sequence, first_head, start, stop)
    values_at = operands.between(call.value, sequence, first_head, start, stop)
    top = tl.full([call.rows, 1], float("-inf"), tl.float32)
    total = tl.zeros([call.rows, 1], tl.float32)
    sums = tl.zeros([call.rows, call.value.width], tl.float32)
    for step in range(steps[0], steps[1]):
        first = (start // call.keys + step) * call.keys
        columns = first + tl.arange(0, call.keys)[None, :]
        # What is read once must not push the code, the bounds and the page table out of L2.
        keys = operands.load(call.key, keys_at, first, part, call.keys, EVICTION="evict_first")
        values = operands.load(call.value, values_at, first, part, call.keys, EVICTION="evict_first").part.to(
            queries.part.dtype
        )
        bias = scoring.load_bias(call.rule, sequence, heads, positions, columns)
        products = operands.product(call.key, queries, keys, call.precision) * factors
        visible = _allowed(call, sequence, heads, positions, columns, (own_start <= columns) & (columns < own_stop))
        scores = tl.where(visible, scoring.scores(call.rule, sequence, products, bias)[0], float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1, keep_dims=True))
        shift = tl.where(new_top == float("-inf"), 0.0, new_top)
        decay = tl.exp2((top - shift) * call.rule.exponent_unit)
        weights = tl.exp2((scores - shift) * call.rule.exponent_unit + LIFT)
        top, total = new_top, total * decay + tl.sum(weights, 1, keep_dims=True)
        if call.rule.dropout is not None:
            weights = tl.where(scoring.survives(call.rule.dropout, sequence, heads, positions, columns), weights, 0.0)
        sums = tl.dot(weights.to(values.dtype), values, sums * decay, input_precision=call.precision)
    rows = (slot.to(tl.int64) * call.query.length + positions) * call.query.heads + heads
    width = part * call.value.width + tl.arange(0, call.value.width)[None, :]
    tl.store(partial[0] + rows * call.value.size + width, sums * 2.0**-LIFT, exist & (width < call.value.size))
    tl.store(partial[1] + 2 * rows, top, exist & (part == 0))
    tl.store(partial[1] + 2 * rows + 1, total * 2.0**-LIFT, exist & (part == 0))


@triton.jit
def attention_decode(
    call: Call,
    grid_sizes: tl.tuple,
    partial_sums: tl.tensor,
    partial_statistics: tl.tensor,
    slot_ranges: tl.tensor,
    SEQUENCES: tl.constexpr,
) -> None:
    """`SEQUENCES` is at least their number, or None if each has equally many gangs of its own."""
    gangs, lanes, gangs_each = grid_sizes
    gang, lane = divide(tl.program_id(0), lanes)
    if SEQUENCES is None:
        sequence, rank = divide(gang, gangs_each)
        steps = shares.steps(call.bounds, sequence, call.keys)
        share = divide(steps + gangs_each - 1, gangs_each)[0]
        own = rank * share, tl.minimum((rank + 1) * share, steps)
        _attend(call, lane, sequence, own, gang, (partial_sums, partial_statistics))
    else:
        share, stop, sequence, reached = shares.locate(call.bounds, gang, gangs, call.keys, SEQUENCES)
        while reached < stop:
            steps, done = shares.steps(call.bounds, sequence, call.keys), gang * share - reached - shares.TOLL
            own = tl.maximum(done, 0), tl.minimum(done + share, steps)
            _attend(call, lane, sequence, own, sequence + gang, (partial_sums, partial_statistics))
            if (lane == 0) & (gang * share <= reached):
                tl.store(slot_ranges + 2 * sequence, sequence + gang)
                tl.store(
                    slot_ranges + 2 * sequence + 1, sequence + divide(reached + shares.TOLL + steps - 1, share)[0] + 1
                )
            reached += shares.TOLL + steps
            sequence += 1


@triton.jit
def attention_decode_merge(
    partial_sums: tl.tensor,
    partial_statistics: tl.tensor,
    slot_ranges: tl.tensor,
    rule: Scoring,
    sinks: tl.tuple,
    sizes: tl.tuple,
    output: tl.tensor,
    log_sums: tl.tensor,
    shifts: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """A block makes `WIDTH` columns for one query of one head. `sinks` has its strides by sequence and by head."""
    length, heads, group, gangs_each = sizes
    PARTS: tl.constexpr = (SIZE + WIDTH - 1) // WIDTH
    row, columns = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS * WIDTH + tl.arange(0, WIDTH)
    sequence, place = divide(row, length * heads)
    position, head = divide(place, heads)
    if slot_ranges is None:
        start, stop = sequence * gangs_each, (sequence + 1) * gangs_each
    else:
        start, stop = tl.load(slot_ranges + 2 * sequence), tl.load(slot_ranges + 2 * sequence + 1)
    top = float("-inf")
    if sinks is not None:
        top = tl.load(sinks[0] + sequence * sinks[1] + head * sinks[2])
    gain = scoring.output_gain(rule, sequence, divide(head, group)[0])
    # The sink's weight. Without a sink it decays to zero in the first step.
    total, shift, sums = 1.0, 0.0, tl.zeros([WIDTH], tl.float32)
    for first in range(start, stop, SLOTS):
        slots = first + tl.arange(0, SLOTS)
        rows, exist = slots.to(tl.int64) * length * heads + place, slots < stop
        parts = tl.load(partial_sums + rows[:, None] * SIZE + columns, exist[:, None] & (columns < SIZE), 0.0)
        tops = tl.load(partial_statistics + 2 * rows, exist, float("-inf"))
        totals = tl.load(partial_statistics + 2 * rows + 1, exist, 0.0)
        new_top = tl.maximum(top, tl.max(tops))
        shift = tl.where(new_top == float("-inf"), 0.0, new_top)
        decay, weights = tl.exp2((top - shift) * rule.exponent_unit), tl.exp2((tops - shift) * rule.exponent_unit)
        top, total = new_top, total * decay + tl.sum(totals * weights)
        sums = sums * decay + tl.sum(parts * weights[:, None], 0)
    sums *= gain / tl.where(total == 0, 1.0, total)
    tl.store(output + row.to(tl.int64) * SIZE + columns, sums.to(output.dtype.element_ty), columns < SIZE)
    if tl.program_id(0) % PARTS == 0:
        by_head = (sequence * heads + head).to(tl.int64) * length + position
        tl.store(log_sums + by_head, tl.log(total))
        tl.store(shifts + by_head, shift)
