"""The backward kernels: one for queries, one for keys and values, two for the bias, one for a traced scale.

Each recomputes the weights and alone writes its tile of a gradient, so all are reproducible, and one whose gradient
is not used never runs.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from jax_hopper.kernels.attention import scoring, visibility
from jax_hopper.kernels.attention.portable import operands
from jax_hopper.kernels.attention.portable.forward import query_tile
from jax_hopper.kernels.attention.portable.operands import Operand, Tile
from jax_hopper.kernels.attention.scoring import Scoring
from jax_hopper.kernels.attention.statistics import Statistics
from jax_hopper.kernels.attention.visibility import Visibility
from jax_hopper.kernels.strided import divide


class Call(NamedTuple):
    query: Operand
    key: Operand
    value: Operand
    output_grad: Operand
    statistics: Statistics
    view: Visibility
    rule: Scoring


OPERANDS = Call._fields[:4]


class Block(NamedTuple):
    products: tl.tensor
    slope: tl.tensor  # Of the softcap.
    weights: tl.tensor
    kept: tl.tensor  # The weights after dropout, but before its gain.
    logit_grads: tl.tensor


@triton.jit
def _load_pair(
    left: Operand, right: Operand, place: tl.tuple, ROWS: tl.constexpr, is_edge: tl.tensor = True
) -> tuple[Tile, Tile]:
    batch, row, head, part = place
    return (
        operands.load(left, operands.at(left, batch, head), row, part, ROWS, is_edge),
        operands.load(right, operands.at(right, batch, head), row, part, ROWS, is_edge),
    )


@triton.jit
def _load_side(call: Call, place: tl.tuple, ROWS: tl.constexpr, OF_KEYS: tl.constexpr) -> tuple[Tile, Tile]:
    if OF_KEYS:
        return _load_pair(call.key, call.value, place, ROWS)
    else:
        return _load_pair(call.query, call.output_grad, place, ROWS)


@triton.jit
def _recompute(
    call: Call,
    place: tl.tuple,
    is_edge: tl.tensor,
    bias: tl.tensor,
    own: tl.tuple,
    visited: tl.tuple,
    PRECISION: tl.constexpr,
) -> Block:
    """`own` and `visited` are the tiles of rows and of columns: queries with output gradients, or keys with values.

    `bias` is None unless the caller has loaded it.
    """
    batch, head, first_row, first_column = place
    rows = first_row + tl.arange(0, own[0].part.shape[0])[:, None]
    columns = first_column + tl.arange(0, visited[0].part.shape[0])[None, :]
    if call.view.transposed:
        queries, keys = columns, rows
    else:
        queries, keys = rows, columns
    statistics = call.statistics
    at = (batch * statistics.heads + head).to(tl.int64) * statistics.padded_length + queries
    offsets, shifts, deltas = (
        tl.load(statistics.offsets + at),
        tl.load(statistics.shifts + at),
        tl.load(statistics.deltas + at),
    )
    if bias is None:
        bias = scoring.load_bias(call.rule, batch, head, queries, keys)
    products = operands.product(call.key, own[0], visited[0], PRECISION)
    weight_grads = operands.product(call.value, own[1], visited[1], PRECISION)
    scores, slope = scoring.scores(call.rule, batch, products, bias)
    if is_edge:
        scores = visibility.hide(call.view, batch, head, rows, first_column, columns, scores)
    # The bound matters if a huge product comes out a last place higher than it did in the forward pass.
    weights = tl.exp2(tl.minimum((scores - shifts) * call.rule.exponent_unit - offsets, 0.0, tl.PropagateNan.ALL))
    kept = weights
    if call.rule.dropout is not None:
        survives = scoring.survives(call.rule.dropout, batch, head, queries, keys)
        kept = tl.where(survives, weights, 0.0)
        weight_grads = tl.where(survives, weight_grads * call.rule.dropout.gain, 0.0)
    return Block(products, slope, weights, kept, weights * (weight_grads - deltas))


@triton.jit
def _store_sums(call: Call, base: tl.tensor, place: tl.tuple, sums: tl.tensor) -> None:
    """One number for each row of a tile, into [*batch, heads, rows]."""
    batch, head, tile = place
    rows = tile * sums.shape[0] + tl.arange(0, sums.shape[0])
    tl.store(base + (batch * call.query.heads + head).to(tl.int64) * call.view.rows + rows, sums, rows < call.view.rows)


@triton.jit
def portable_attention_query_grad(
    call: Call,
    query_grad: tl.tensor,
    logit_grads: tl.tensor,
    query_slopes: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    PARTS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """The two sums for `surplus` may be None."""
    batch, head, tile, part = query_tile(call.query, QUERIES, PARTS)
    corner = (batch, tile * QUERIES, head, part)
    own = _load_pair(call.query, call.output_grad, corner, QUERIES)
    sums = tl.zeros([QUERIES, call.query.width], tl.float32)
    slope_sums, grad_sums = tl.zeros([QUERIES, call.query.width], tl.float32), tl.zeros([QUERIES], tl.float32)
    cursor, steps = visibility.plan(call.view, batch, head, tile, QUERIES, KEYS)
    for step in range(steps):
        first, is_edge = visibility.visit(call.view, cursor, step, tile, QUERIES, KEYS)
        visited = _load_pair(call.key, call.value, (batch, first, head, part), KEYS, is_edge)
        block = _recompute(call, (batch, head, tile * QUERIES, first), is_edge, None, own, visited, PRECISION)
        product_grads = (block.logit_grads * block.slope).to(own[0].part.dtype)
        sums = tl.dot(product_grads, visited[0].part, sums, input_precision=PRECISION)
        if query_slopes is not None:
            grad_sums += tl.sum(block.logit_grads, 1)
            weights = (block.weights * block.slope).to(tl.bfloat16)
            slope_sums = tl.dot(weights, visited[0].part.to(tl.bfloat16), slope_sums)
    if call.rule.fixed_scale is not None:
        sums *= call.rule.fixed_scale
    sizes = (call.query.length, call.query.heads)
    operands.store(query_grad, sizes, corner, sums, call.query.size)
    if query_slopes is not None:
        operands.store(query_slopes, sizes, corner, slope_sums * scoring.scale_of(call.rule, batch), call.query.size)
        if part == 0:
            _store_sums(call, logit_grads, (batch, head, tile), grad_sums)


@triton.jit
def portable_attention_key_value_grads(
    call: Call,
    heads: tl.tensor,
    key_grad: tl.tensor,
    value_grad: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    PARTS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """The gradients have `heads` heads, each the sum over an equal share of the query heads."""
    part = tl.program_id(0) % PARTS
    problem, tile = divide(tl.program_id(0) // PARTS, tl.cdiv(call.key.length, KEYS))
    batch, head = divide(problem, heads)
    share = call.query.heads // heads
    own = _load_pair(call.key, call.value, (batch, tile * KEYS, head * share, part), KEYS)
    key_sums = tl.zeros([KEYS, call.key.width], tl.float32)
    value_sums = tl.zeros([KEYS, call.value.width], tl.float32)
    for member in range(share):
        query_head = head * share + member
        cursor, steps = visibility.plan(call.view, batch, query_head, tile, KEYS, QUERIES)
        for step in range(steps):
            first, is_edge = visibility.visit(call.view, cursor, step, tile, KEYS, QUERIES)
            visited = _load_pair(call.query, call.output_grad, (batch, first, query_head, part), QUERIES, is_edge)
            place = (batch, query_head, tile * KEYS, first)
            block = _recompute(call, place, is_edge, None, own, visited, PRECISION)
            weights = block.kept.to(own[0].part.dtype)
            value_sums = tl.dot(weights, visited[1].part, value_sums, input_precision=PRECISION)
            product_grads = (block.logit_grads * block.slope).to(own[0].part.dtype)
            key_sums = tl.dot(product_grads, visited[0].part, key_sums, input_precision=PRECISION)
    if call.rule.dropout is not None:
        value_sums *= call.rule.dropout.gain
    key_sums *= scoring.scale_of(call.rule, batch)
    sizes, corner = (call.key.length, heads), (batch, tile * KEYS, head, part)
    operands.store(key_grad, sizes, corner, key_sums, call.key.size)
    operands.store(value_grad, sizes, corner, value_sums, call.value.size)


@triton.jit
def portable_attention_bias_grad(
    call: Call,
    lists: tl.tensor,
    counts: tl.tensor,
    list_length: tl.tensor,
    bias_grad: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A block sums one tile over a list of `batch * heads + head`."""
    rows, columns = call.query.length, call.key.length
    query_tiles, key_tiles = tl.cdiv(rows, QUERIES), tl.cdiv(columns, KEYS)
    rest, key_tile = divide(tl.program_id(0), key_tiles)
    matrix, query_tile = divide(rest, query_tiles)
    sums = tl.zeros([QUERIES, KEYS], tl.float32)
    cursor = lists + tl.program_id(0).to(tl.int64) * list_length
    row = query_tile * QUERIES + tl.arange(0, QUERIES)[:, None]
    column = key_tile * KEYS + tl.arange(0, KEYS)[None, :]
    bias = scoring.load_bias(call.rule, *divide(tl.load(cursor) >> 1, call.query.heads), row, column)
    for step in range(tl.load(counts + tl.program_id(0))):
        entry = tl.load(cursor + step)
        batch, head = divide(entry >> 1, call.query.heads)
        own = _load_pair(call.query, call.output_grad, (batch, query_tile * QUERIES, head, 0), QUERIES)
        visited = _load_pair(call.key, call.value, (batch, key_tile * KEYS, head, 0), KEYS)
        place = (batch, head, query_tile * QUERIES, key_tile * KEYS)
        block = _recompute(call, place, entry & 1 != 0, bias, own, visited, PRECISION)
        # Quicker than clearing the padding of four tiles in each step.
        sums += tl.where(block.weights == 0, 0.0, block.logit_grads)
    pointers = bias_grad + (matrix.to(tl.int64) * rows + row) * columns + column
    tl.store(pointers, sums.to(bias_grad.dtype.element_ty), (row < rows) & (column < columns))


@triton.jit
def portable_attention_bias_sums(
    call: Call, logit_grads: tl.tensor, QUERIES: tl.constexpr, KEYS: tl.constexpr, PRECISION: tl.constexpr
) -> None:
    """For a bias that is constant along the view's columns: the logits' gradients, summed for each row."""
    ROWS: tl.constexpr = KEYS if call.view.transposed else QUERIES
    COLUMNS: tl.constexpr = QUERIES if call.view.transposed else KEYS
    problem, tile = divide(tl.program_id(0), tl.cdiv(call.view.rows, ROWS))
    batch, head = divide(problem, call.query.heads)
    own = _load_side(call, (batch, tile * ROWS, head, 0), ROWS, call.view.transposed)
    sums = tl.zeros([ROWS], tl.float32)
    cursor, steps = visibility.plan(call.view, batch, head, tile, ROWS, COLUMNS)
    for step in range(steps):
        first, is_edge = visibility.visit(call.view, cursor, step, tile, ROWS, COLUMNS)
        visited = _load_side(call, (batch, first, head, 0), COLUMNS, not call.view.transposed)
        block = _recompute(call, (batch, head, tile * ROWS, first), is_edge, None, own, visited, PRECISION)
        sums += tl.sum(block.logit_grads, 1)
    _store_sums(call, logit_grads, (batch, head, tile), sums)


@triton.jit
def portable_attention_scale_grad(
    call: Call,
    terms: tl.tensor,
    logit_grads: tl.tensor,
    scale_slopes: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Three sums for each query: its term of the gradient, and two for `surplus`."""
    batch, head, tile, _ = query_tile(call.query, QUERIES, 1)
    own = _load_pair(call.query, call.output_grad, (batch, tile * QUERIES, head, 0), QUERIES)
    term_sums, grad_sums, slope_sums = (
        tl.zeros([QUERIES], tl.float32),
        tl.zeros([QUERIES], tl.float32),
        tl.zeros([QUERIES], tl.float32),
    )
    cursor, steps = visibility.plan(call.view, batch, head, tile, QUERIES, KEYS)
    for step in range(steps):
        first, is_edge = visibility.visit(call.view, cursor, step, tile, QUERIES, KEYS)
        visited = _load_pair(call.key, call.value, (batch, first, head, 0), KEYS, is_edge)
        block = _recompute(call, (batch, head, tile * QUERIES, first), is_edge, None, own, visited, PRECISION)
        slopes = block.products * block.slope
        term_sums += tl.sum(block.logit_grads * slopes, 1)
        grad_sums += tl.sum(block.logit_grads, 1)
        slope_sums += tl.sum(block.weights * slopes, 1)
    _store_sums(call, terms, (batch, head, tile), term_sums)
    _store_sums(call, logit_grads, (batch, head, tile), grad_sums)
    _store_sums(call, scale_slopes, (batch, head, tile), slope_sums)
