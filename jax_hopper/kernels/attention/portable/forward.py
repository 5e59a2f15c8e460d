"""The forward kernel. A block attends for one tile of queries of one head."""

import triton
import triton.language as tl

from jax_hopper.kernels.attention import scoring, visibility
from jax_hopper.kernels.attention.portable import operands
from jax_hopper.kernels.attention.portable.operands import Operand
from jax_hopper.kernels.attention.positions import look_up
from jax_hopper.kernels.attention.scoring import Scoring
from jax_hopper.kernels.attention.visibility import Visibility
from jax_hopper.kernels.strided import divide


@triton.jit
def query_tile(query: Operand, QUERIES: tl.constexpr, PARTS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This block's batch, head, tile and part. Late tiles go first, since under a causal mask they are the longest."""
    tiles = tl.cdiv(query.length, QUERIES)
    problem, rank = divide(tl.program_id(0) // PARTS, tiles)
    batch, head = divide(problem, query.heads)
    return batch, head, tiles - 1 - rank, tl.program_id(0) % PARTS


@triton.jit
def portable_attention_forward(
    query: Operand,
    key: Operand,
    value: Operand,
    view: Visibility,
    rule: Scoring,
    log_sums: tl.tensor,
    shifts: tl.tensor,
    output: tl.tensor,
    remainder: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    PARTS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    batch, head, tile, part = query_tile(query, QUERIES, PARTS)
    rows = tile * QUERIES + tl.arange(0, QUERIES)
    queries = operands.load(query, operands.at(query, batch, head), tile * QUERIES, part, QUERIES)
    key_head, value_head = operands.at(key, batch, head), operands.at(value, batch, head)
    key_scale = scoring.key_scale_of(rule, batch, head // key.head_repeats)
    top = tl.full([QUERIES], float("-inf"), tl.float32)
    if rule.sinks is not None:
        top = tl.zeros([QUERIES], tl.float32) + look_up(rule.sinks, batch, head)
    # The sink's weight. Without a sink it decays to zero in the first step.
    total = tl.full([QUERIES], 1.0, tl.float32)
    shift = tl.zeros([QUERIES], tl.float32)
    sums = tl.zeros([QUERIES, value.width], tl.float32)
    rounded_total = total
    cursor, steps = visibility.plan(view, batch, head, tile, QUERIES, KEYS)
    for step in range(steps):
        first, is_edge = visibility.visit(view, cursor, step, tile, QUERIES, KEYS)
        columns = first + tl.arange(0, KEYS)[None, :]
        keys = operands.load(key, key_head, first, part, KEYS)
        values = operands.load(value, value_head, first, part, KEYS, is_edge).part.to(queries.part.dtype)
        bias = scoring.load_bias(rule, batch, head, rows[:, None], columns)
        scores = scoring.scores(rule, batch, operands.product(key, queries, keys, PRECISION) * key_scale, bias)[0]
        if is_edge:
            scores = visibility.hide(view, batch, head, rows[:, None], first, columns, scores)
        new_top = tl.maximum(top, tl.max(scores, 1))
        shift = tl.where(new_top == float("-inf"), 0.0, new_top)
        decay = tl.exp2((top - shift) * rule.exponent_unit)
        weights = tl.exp2((scores - shift[:, None]) * rule.exponent_unit)
        total = total * decay + tl.sum(weights, 1)
        top = new_top
        if remainder is not None:
            rounded_total = rounded_total * decay + tl.sum(weights.to(values.dtype).to(tl.float32), 1)
        if rule.dropout is not None:
            weights = tl.where(scoring.survives(rule.dropout, batch, head, rows[:, None], columns), weights, 0.0)
        if remainder is None:
            sums = tl.dot(weights.to(values.dtype), values, sums * decay[:, None], input_precision=PRECISION)
        else:
            # Tensor cores truncate as they add, which would shrink a long sum by more than the remainder holds.
            sums = tl.fma(sums, tl.broadcast_to(decay[:, None], sums.shape), tl.dot(weights.to(values.dtype), values))
    gain = scoring.output_gain(rule, batch, head // key.head_repeats)
    result = (sums * (gain / tl.where(total == 0, 1.0, total))[:, None]).to(output.dtype.element_ty)
    place = (batch, tile * QUERIES, head, part)
    operands.store(output, (query.length, query.heads), place, result, value.size)
    if remainder is not None:
        mean = sums * (gain / tl.where(total == 0, 1.0, rounded_total))[:, None]
        operands.store(remainder, (query.length, query.heads), place, mean - result.to(tl.float32), value.size)
    places = (batch * query.heads + head).to(tl.int64) * query.length + rows
    if part == 0:
        tl.store(log_sums + places, tl.log(total), rows < query.length)
        tl.store(shifts + places, shift, rows < query.length)
