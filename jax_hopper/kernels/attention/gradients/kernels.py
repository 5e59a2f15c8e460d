"""The kernels: one for dQ, one for dK and dV, one for the bias, one for a traced scale.

Each recomputes the weights and alone writes its tile of a gradient, so all are reproducible, and one whose gradient
is not used never runs.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from jax_hopper.kernels.attention import block_mask, pointers, score
from jax_hopper.kernels.attention.block_mask import BlockMask
from jax_hopper.kernels.attention.pointers import LoadedTile, PointerOperand
from jax_hopper.kernels.attention.preprocess import PADDING, Statistics
from jax_hopper.kernels.attention.score import ScoreFunction
from jax_hopper.kernels.attention.tiling import query_tile
from jax_hopper.kernels.common.strided import divide


class BackwardParams(NamedTuple):
    query: PointerOperand
    key: PointerOperand
    value: PointerOperand
    output_grad: PointerOperand
    statistics: Statistics
    mask: BlockMask
    score_fn: ScoreFunction
    precision: tl.constexpr


OPERANDS = BackwardParams._fields[:4]


class Recomputed(NamedTuple):
    products: tl.tensor
    slope: tl.tensor  # Of the softcap and any `score_mod`.
    weights: tl.tensor
    kept: tl.tensor  # The weights after dropout, but before its gain.
    logit_grads: tl.tensor
    bias_grads: tl.tensor
    # What a `score_mod` is given.
    unmodified: tl.tensor
    place: tl.tuple


@triton.jit
def _load_pair(
    first: PointerOperand, second: PointerOperand, place: tl.tuple, ROWS: tl.constexpr, is_partial: tl.tensor = True
) -> tuple[LoadedTile, LoadedTile]:
    return pointers.load_at(first, place, ROWS, is_partial), pointers.load_at(second, place, ROWS, is_partial)


@triton.jit
def load_side(
    params: BackwardParams, place: tl.tuple, ROWS: tl.constexpr, OF_KEYS: tl.constexpr
) -> tuple[LoadedTile, LoadedTile]:
    if OF_KEYS:
        return _load_pair(params.key, params.value, place, ROWS)
    else:
        return _load_pair(params.query, params.output_grad, place, ROWS)


@triton.jit
def recompute(
    params: BackwardParams, place: tl.tuple, is_partial: tl.tensor, bias: tl.tensor, own: tl.tuple, visited: tl.tuple
) -> Recomputed:
    """`own` and `visited` are the tiles of rows and of columns: queries with output gradients, or keys with values.

    `bias` is None unless the caller has loaded it.
    """
    batch, head, first_row, first_column = place
    rows = first_row + tl.arange(0, own[0].part.shape[0])[:, None]
    columns = first_column + tl.arange(0, visited[0].part.shape[0])[None, :]
    loaded = load_for_scores(params, (batch, head, rows, columns), bias)
    products = pointers.product(params.key, own[0], visited[0], params.precision, params.mask.transposed)
    dp = pointers.product(params.value, own[1], visited[1], params.precision)
    return from_products(params, (batch, head, rows, columns), (first_column, is_partial), loaded, products, dp)


@triton.jit
def _pairs(mask: BlockMask, place: tl.tuple) -> tl.tuple:
    """The batch, the head, the queries and the keys."""
    batch, head, rows, columns = place
    if mask.transposed:
        return batch, head, columns, rows
    else:
        return place


@triton.jit
def load_for_scores(params: BackwardParams, place: tl.tuple, bias: tl.tensor = None) -> tl.tuple:
    """The statistics and the bias. `place` is the batch, the head, the rows and the columns."""
    batch, head, queries, keys = _pairs(params.mask, place)
    statistics = params.statistics
    at = (batch * statistics.heads + head).to(tl.int64) * (statistics.padded_length // PADDING) * PADDING + queries
    offsets, shifts, deltas = [tl.load(x + at) for x in (statistics.offsets, statistics.shifts, statistics.deltas)]
    if bias is None:
        bias = score.load_bias(params.score_fn, batch, head, queries, keys)
    return offsets, shifts, deltas, bias


@triton.jit
def from_products(
    params: BackwardParams, place: tl.tuple, block: tl.tuple, loaded: tl.tuple, products: tl.tensor, dp: tl.tensor
) -> Recomputed:
    """`block` comes from `block_mask.block_at`, and `loaded` from `load_for_scores`."""
    batch, head, rows, columns = place
    first_column, is_partial = block
    offsets, shifts, deltas, bias = loaded
    unmodified, slope = score.apply(params.score_fn, score.scale_of(params.score_fn, batch), products, bias)
    pairs = _pairs(params.mask, place)
    scores = score.modified(params.score_fn, pairs, unmodified)
    if params.score_fn.mod is not None:
        # For a query past the end, the function may give NaN.
        scores = tl.where(offsets == float("inf"), float("-inf"), scores)
    if is_partial:
        scores = block_mask.apply(params.mask, (batch, head, first_column), rows, columns, scores)
    weights = score.weights(params.score_fn, scores, offsets, shifts)
    kept, dp = score.dropped(params.score_fn, pairs, weights, dp)
    logit_grads = weights * (dp - deltas)
    slope = score.through_mod(params.score_fn, pairs, unmodified, weights, slope)
    bias_grads = score.through_mod(params.score_fn, pairs, unmodified, weights, logit_grads)
    return Recomputed(products, slope, weights, kept, logit_grads, bias_grads, unmodified, pairs)


@triton.jit
def store_sums(params: BackwardParams, base: tl.tensor, place: tl.tuple, sums: tl.tensor) -> None:
    """One number for each row of a tile, into [*batch, heads, rows]."""
    batch, head, tile = place
    rows = tile * sums.shape[0] + tl.arange(0, sums.shape[0])
    addresses = base + (batch * params.query.heads + head).to(tl.int64) * params.mask.rows + rows
    tl.store(addresses, sums, rows < params.mask.rows)


@triton.jit
def portable_attention_query_grad(
    params: BackwardParams,
    query_grad: tl.tensor,
    logit_grads: tl.tensor,
    query_slopes: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """The two sums for `delta_error` may be None."""
    batch, head, tile, part = query_tile(params.query, BLOCK_M, PARTS)
    corner = (batch, tile * BLOCK_M, head, part)
    own = _load_pair(params.query, params.output_grad, corner, BLOCK_M)
    sums = tl.zeros([BLOCK_M, params.query.width], tl.float32)
    slope_sums, grad_sums = tl.zeros([BLOCK_M, params.query.width], tl.float32), tl.zeros([BLOCK_M], tl.float32)
    cursor, steps = block_mask.block_range(params.mask, batch, head, tile, BLOCK_M, BLOCK_N)
    for step in range(steps):
        first, is_partial = block_mask.block_at(params.mask, cursor, step, tile, BLOCK_M, BLOCK_N)
        visited = _load_pair(params.key, params.value, (batch, first, head, part), BLOCK_N, is_partial)
        block = recompute(params, (batch, head, tile * BLOCK_M, first), is_partial, None, own, visited)
        ds = pointers.in_terms(block.logit_grads * block.slope, params.query)
        sums = pointers.accumulate(ds, visited[0], sums, params.precision)
        if query_slopes is not None:
            grad_sums += tl.sum(block.logit_grads, 1)
            weights = (block.weights * block.slope).to(tl.bfloat16)
            slope_sums = tl.dot(weights, visited[0].part.to(tl.bfloat16), slope_sums)
    sums *= score.scale_of(params.score_fn, batch)
    sizes = (params.query.length, params.query.heads)
    pointers.store(query_grad, sizes, corner, sums, params.query.size)
    if query_slopes is not None:
        slope_sums *= score.scale_of(params.score_fn, batch)
        pointers.store(query_slopes, sizes, corner, slope_sums, params.query.size)
        if part == 0:
            store_sums(params, logit_grads, (batch, head, tile), grad_sums)


@triton.jit
def portable_attention_key_value_grads(
    params: BackwardParams,
    sizes: tl.tuple,
    key_grad: tl.tensor,
    value_grad: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Each of so many heads sums over equally many query heads. So many splits take turns at its blocks."""
    heads, splits = sizes
    part = tl.program_id(0) % PARTS
    batch_head, tile = divide(tl.program_id(0) // PARTS, tl.cdiv(params.key.length, BLOCK_N))
    batch, own_head = divide(batch_head, heads * splits)
    head, split = divide(own_head, splits)
    group = params.query.heads // heads
    own = _load_pair(params.key, params.value, (batch, tile * BLOCK_N, head * group, part), BLOCK_N)
    dk = tl.zeros([BLOCK_N, params.key.width], tl.float32)
    dv = tl.zeros([BLOCK_N, params.value.width], tl.float32)
    for offset in range(group):
        query_head = head * group + offset
        cursor, steps = block_mask.block_range(params.mask, batch, query_head, tile, BLOCK_N, BLOCK_M)
        for step in range(split, steps, splits):
            first, is_partial = block_mask.block_at(params.mask, cursor, step, tile, BLOCK_N, BLOCK_M)
            corner = (batch, first, query_head, part)
            visited = _load_pair(params.query, params.output_grad, corner, BLOCK_M, is_partial)
            place = (batch, query_head, tile * BLOCK_N, first)
            block = recompute(params, place, is_partial, None, own, visited)
            dv = pointers.accumulate(pointers.in_terms(block.kept, params.query), visited[1], dv, params.precision)
            ds = pointers.in_terms(block.logit_grads * block.slope, params.query)
            dk = pointers.accumulate(ds, visited[0], dk, params.precision)
    if params.score_fn.dropout is not None:
        dv *= params.score_fn.dropout.gain
    dk *= score.scale_of(params.score_fn, batch)
    shape, corner = (params.key.length, heads * splits), (batch, tile * BLOCK_N, own_head, part)
    pointers.store(key_grad, shape, corner, dk, params.key.size)
    pointers.store(value_grad, shape, corner, dv, params.value.size)


@triton.jit
def portable_attention_bias_grad(
    params: BackwardParams,
    lists: tl.tensor,
    counts: tl.tensor,
    list_length: tl.tensor,
    bias_grad: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """A CTA sums one tile over a list of `batch * heads + head`."""
    rows, columns = params.query.length, params.key.length
    query_tiles, key_tiles = tl.cdiv(rows, BLOCK_M), tl.cdiv(columns, BLOCK_N)
    rest, key_tile = divide(tl.program_id(0), key_tiles)
    matrix, query_tile = divide(rest, query_tiles)
    sums = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    cursor = lists + tl.program_id(0).to(tl.int64) * list_length
    row = query_tile * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = key_tile * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    bias = score.load_bias(params.score_fn, *divide(tl.load(cursor) >> 1, params.query.heads), row, column)
    for step in range(tl.load(counts + tl.program_id(0))):
        entry = tl.load(cursor + step)
        batch, head = divide(entry >> 1, params.query.heads)
        own = _load_pair(params.query, params.output_grad, (batch, query_tile * BLOCK_M, head, 0), BLOCK_M)
        visited = _load_pair(params.key, params.value, (batch, key_tile * BLOCK_N, head, 0), BLOCK_N)
        place = (batch, head, query_tile * BLOCK_M, key_tile * BLOCK_N)
        block = recompute(params, place, entry & 1 != 0, bias, own, visited)
        # Quicker than zeroing the padding of four tiles in each step.
        sums += tl.where(block.weights == 0, 0.0, block.bias_grads)
    addresses = bias_grad + (matrix.to(tl.int64) * rows + row) * columns + column
    tl.store(addresses, sums.to(bias_grad.dtype.element_ty), (row < rows) & (column < columns))


@triton.jit
def portable_attention_scale_grad(
    params: BackwardParams,
    terms: tl.tensor,
    logit_grads: tl.tensor,
    scale_slopes: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Three sums for each query: its term of the gradient, and two for `delta_error`."""
    batch, head, tile, _ = query_tile(params.query, BLOCK_M, 1)
    own = _load_pair(params.query, params.output_grad, (batch, tile * BLOCK_M, head, 0), BLOCK_M)
    term_sums, grad_sums, slope_sums = [tl.zeros([BLOCK_M], tl.float32) for _ in (0, 1, 2)]
    cursor, steps = block_mask.block_range(params.mask, batch, head, tile, BLOCK_M, BLOCK_N)
    for step in range(steps):
        first, is_partial = block_mask.block_at(params.mask, cursor, step, tile, BLOCK_M, BLOCK_N)
        visited = _load_pair(params.key, params.value, (batch, first, head, 0), BLOCK_N, is_partial)
        block = recompute(params, (batch, head, tile * BLOCK_M, first), is_partial, None, own, visited)
        slopes = block.products * block.slope
        term_sums += tl.sum(block.logit_grads * slopes, 1)
        grad_sums += tl.sum(block.logit_grads, 1)
        slope_sums += tl.sum(block.weights * slopes, 1)
    store_sums(params, terms, (batch, head, tile), term_sums)
    store_sums(params, logit_grads, (batch, head, tile), grad_sums)
    store_sums(params, scale_slopes, (batch, head, tile), slope_sums)
