"""The forward kernels. One stores each block's weights under its own row max, and one sums the values by them."""

import triton
import triton.language as tl

from jax_hopper.kernels.attention import block_mask, forward_params, pointers, score, softmax
from jax_hopper.kernels.attention.forward_params import ForwardParams
from jax_hopper.kernels.attention.materialized import chunks
from jax_hopper.kernels.attention.materialized.chunks import BLOCK, Chunk
from jax_hopper.kernels.common.strided import divide

# A block's row max, its row sum, and the row sum of its rounded weights.
STATISTICS = tl.constexpr(3)


@triton.jit
def attention_block_weights(
    params: ForwardParams, chunk: Chunk, splits: tl.tensor, weights: tl.tensor, statistics: tl.tensor
) -> None:
    """So many `splits` take turns at a tile's blocks."""
    index, split = divide(tl.program_id(0), splits)
    exists, batch, head, tile = chunks.query_tile(chunk, params.query, index)
    if not exists:
        return
    lanes, first_block = tl.arange(0, BLOCK), chunks.first_block(chunk, params.query, batch, head)
    queries = pointers.load_at(params.query, (batch, tile * BLOCK, head, 0), BLOCK)
    cursor, steps = block_mask.block_range(params.mask, batch, head, tile, BLOCK, BLOCK)
    for step in range(split, steps, splits):
        first, is_partial = block_mask.block_at(params.mask, cursor, step, tile, BLOCK, BLOCK)
        pairs = (batch, head, tile * BLOCK + lanes[:, None], first + lanes[None, :])
        keys = pointers.load_at(params.key, (batch, first, head, 0), BLOCK)
        scores = forward_params.scores(params, pairs, (first, is_partial), queries, keys)
        nothing = (tl.full([BLOCK], float("-inf"), tl.float32), 0.0, 0.0)
        state, own, _ = softmax.update(nothing, scores, params.score_fn.unit_log2)
        terms, block = pointers.in_terms(own, params.query), first_block + tile * chunk.key_blocks + first // BLOCK
        per_row = (state[0], state[1], tl.sum(terms[0].to(tl.float32), 1))
        for row in tl.static_range(STATISTICS):
            tl.store(statistics + (block * STATISTICS + row) * BLOCK + lanes, per_row[row])
        if params.score_fn.dropout is not None:
            terms = pointers.in_terms(tl.where(score.is_kept(params.score_fn.dropout, *pairs), own, 0.0), params.query)
        chunks.store(weights, block, terms)


@triton.jit
def attention_block_outputs(
    params: ForwardParams,
    chunk: Chunk,
    weights: tl.tensor,
    statistics: tl.tensor,
    log_sums: tl.tensor,
    shifts: tl.tensor,
    output: tl.tensor,
    remainder: tl.tensor,
    max_logits: tl.tensor,
    PARTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    part = tl.program_id(0) % PARTS
    exists, batch, head, tile = chunks.query_tile(chunk, params.query, tl.program_id(0) // PARTS)
    if not exists:
        return
    lanes, first_block = tl.arange(0, BLOCK), chunks.first_block(chunk, params.query, batch, head)
    value_head = pointers.at(params.value, batch, head)
    row_max, row_sum, shift = forward_params.first_state(params, batch, head, BLOCK)
    rounded_row_sum, largest = row_sum, tl.full([BLOCK], float("-inf"), tl.float32)
    acc = tl.zeros([BLOCK, params.value.width], tl.float32)
    cursor, steps = block_mask.block_range(params.mask, batch, head, tile, BLOCK, BLOCK)
    for index in range(steps * (BLOCK // DEPTH)):
        step, within = chunks.step_of(index, DEPTH)
        first, is_partial = block_mask.block_at(params.mask, cursor, step, tile, BLOCK, BLOCK)
        block = first_block + tile * chunk.key_blocks + first // BLOCK
        own_max, own_sum, own_rounded = [
            tl.load(statistics + (block * STATISTICS + x) * BLOCK + lanes) for x in (0, 1, 2)
        ]
        if DEPTH < BLOCK:
            own_sum, own_rounded = [tl.where(within == 0, x, 0.0) for x in (own_sum, own_rounded)]
        own = chunks.load(weights, block, lanes, within + tl.arange(0, DEPTH), params.query.terms)
        values = pointers.load(params.value, value_head, first + within, part, DEPTH, is_partial)
        sums = pointers.add_terms(own, values, tl.zeros_like(acc), params.precision)
        state = (row_max, row_sum, shift)
        state, factor, rescale = softmax.update(state, own_max[:, None], params.score_fn.unit_log2, own_sum[:, None])
        row_max, row_sum, shift = state
        largest, rounded_row_sum = (
            tl.maximum(largest, own_max),
            rounded_row_sum * rescale + tl.sum(factor, 1) * own_rounded,
        )
        acc = acc * rescale[:, None] + sums * factor
    corner, per_row = (batch, tile * BLOCK, head, part), (row_sum, rounded_row_sum, shift, largest)
    forward_params.store(params, (log_sums, shifts, output, remainder, max_logits), corner, acc, per_row)
