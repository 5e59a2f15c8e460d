"""The kernels for the gradient of one operand of a `score_mod`, or of a bias with one axis of positions.

A vector's is a sum over each row, and a table's is scattered in `fixed_point`.
"""

import triton
import triton.language as tl

from jax_hopper.kernels.attention import block_mask, mods
from jax_hopper.kernels.attention.gradients import fixed_point
from jax_hopper.kernels.attention.gradients.kernels import BackwardParams, load_side, recompute, store_sums
from jax_hopper.kernels.attention.lookups import look_up
from jax_hopper.kernels.common import scalar
from jax_hopper.kernels.common.strided import Strided, divide


@triton.jit
def _terms(
    params: BackwardParams,
    place: tl.tuple,
    is_partial: tl.tensor,
    own: tl.tuple,
    SLOPE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tuple]:
    """Each pair's share of the gradient, and the function's arguments. The bias has no `SLOPE`."""
    batch, head, _, first = place
    visited = load_side(params, (batch, first, head, 0), COLUMNS, not params.mask.transposed)
    block = recompute(params, place, is_partial, None, own, visited)
    if SLOPE is None:
        return block.bias_grads, ()
    else:
        arguments = (block.unmodified,) + mods.arguments(params.score_fn.mod, block.place)
        terms = block.logit_grads * scalar.evaluate(SLOPE, arguments).to(tl.float32)
        return tl.where(block.weights == 0, 0.0, terms), arguments


@triton.jit
def portable_attention_operand_sums(
    params: BackwardParams,
    terms: tl.tensor,
    sizes: tl.tensor,
    SLOPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """For each of the mask's rows, the sum of the terms, and that of their absolute values."""
    ROWS: tl.constexpr = BLOCK_N if params.mask.transposed else BLOCK_M
    COLUMNS: tl.constexpr = BLOCK_M if params.mask.transposed else BLOCK_N
    batch_head, tile = divide(tl.program_id(0), tl.cdiv(params.mask.rows, ROWS))
    batch, head = divide(batch_head, params.query.heads)
    own = load_side(params, (batch, tile * ROWS, head, 0), ROWS, params.mask.transposed)
    term_sums, size_sums = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32)
    cursor, steps = block_mask.block_range(params.mask, batch, head, tile, ROWS, COLUMNS)
    for step in range(steps):
        first, is_partial = block_mask.block_at(params.mask, cursor, step, tile, ROWS, COLUMNS)
        block = _terms(params, (batch, head, tile * ROWS, first), is_partial, own, SLOPE, COLUMNS)[0]
        term_sums += tl.sum(block, 1)
        size_sums += tl.sum(tl.abs(block), 1)
    store_sums(params, terms, (batch, head, tile), term_sums)
    store_sums(params, sizes, (batch, head, tile), size_sums)


@triton.jit
def _diagonal_sums(terms: tl.tensor) -> tl.tuple:
    """Of `column - row` from 0 up, then from minus the columns up, and so on."""
    COLUMNS: tl.constexpr = terms.shape[1]
    skewed = tl.arange(0, terms.shape[0])[:, None] + tl.arange(0, COLUMNS)[None, :]
    terms = tl.gather(terms, skewed % COLUMNS, 1)
    sums: tl.tuple = ()
    for wraps in tl.static_range((terms.shape[0] + COLUMNS - 1) // COLUMNS + 1):
        sums += (tl.sum(tl.where(skewed // COLUMNS == wraps, terms, 0.0), 0),)
    return sums


@triton.jit
def portable_attention_table_grad(
    params: BackwardParams,
    bounds: Strided,
    matrices: Strided,
    entries: tl.tensor,
    totals: tl.tensor,
    SLOPE: tl.constexpr,
    ENTRY: tl.constexpr,
    BY_DISTANCE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """The pairs of a diagonal may all read one entry."""
    batch_head, tile = divide(tl.program_id(0), tl.cdiv(params.mask.rows, BLOCK_M))
    batch, head = divide(batch_head, params.query.heads)
    own = load_side(params, (batch, tile * BLOCK_M, head, 0), BLOCK_M, False)
    table = totals.to(tl.pointer_type(tl.int64)) + look_up(matrices, batch, head).to(tl.int64) * entries
    inverse = 1.0 / look_up(bounds, batch, head)
    cursor, steps = block_mask.block_range(params.mask, batch, head, tile, BLOCK_M, BLOCK_N)
    for step in range(steps):
        first, is_partial = block_mask.block_at(params.mask, cursor, step, tile, BLOCK_M, BLOCK_N)
        terms, arguments = _terms(params, (batch, head, tile * BLOCK_M, first), is_partial, own, SLOPE, BLOCK_N)
        if BY_DISTANCE:
            sums = _diagonal_sums(terms)
            for wraps in tl.static_range(len(sums)):
                distances = tl.arange(0, BLOCK_N) - wraps * BLOCK_N
                pairs = (batch, head, tile * BLOCK_M + tl.maximum(-distances, 0), first + tl.maximum(distances, 0))
                index = scalar.evaluate(ENTRY, (0.0,) + mods.arguments(params.score_fn.mod, pairs))
                fixed_point.add(table, index, inverse, sums[wraps])
        else:
            fixed_point.add(table, scalar.evaluate(ENTRY, arguments), inverse, terms)
