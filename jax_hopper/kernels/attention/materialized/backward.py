"""The backward kernels. One stores each block's weights and their logits' gradients, and two multiply by them."""

import triton
import triton.language as tl

from jax_hopper.kernels.attention import block_mask, pointers, score
from jax_hopper.kernels.attention.gradients.kernels import BackwardParams, load_side, recompute, store_sums
from jax_hopper.kernels.attention.materialized import chunks
from jax_hopper.kernels.attention.materialized.chunks import BLOCK, Chunk
from jax_hopper.kernels.attention.pointers import PointerOperand
from jax_hopper.kernels.common.strided import divide


@triton.jit
def attention_block_grads(
    params: BackwardParams,
    chunk: Chunk,
    splits: tl.tensor,
    weights: tl.tensor,
    ds: tl.tensor,
    slopes: tl.tensor,
    row_sums: tl.tensor,
) -> None:
    """So many `splits` take turns at a tile's blocks. The last two are for `delta_error`, and may be None."""
    index, split = divide(tl.program_id(0), splits)
    exists, batch, head, tile = chunks.query_tile(chunk, params.query, index)
    if not exists:
        return
    lanes, first_block = tl.arange(0, BLOCK), chunks.first_block(chunk, params.query, batch, head)
    own = load_side(params, (batch, tile * BLOCK, head, 0), BLOCK, False)
    cursor, steps = block_mask.visible_range(params.mask, batch, head, tile, BLOCK, BLOCK)
    for step in range(split, steps, splits):
        first, is_partial = block_mask.block_at(params.mask, cursor, step, tile, BLOCK, BLOCK)
        visited = load_side(params, (batch, first, head, 0), BLOCK, True)
        block = recompute(params, (batch, head, tile * BLOCK, first), is_partial, None, own, visited)
        number = first_block + tile * chunk.key_blocks + first // BLOCK
        chunks.store(weights, number, pointers.in_terms(block.kept, params.query))
        chunks.store(ds, number, pointers.in_terms(block.logit_grads * block.slope, params.query))
        if slopes is not None:
            chunks.store(slopes, number, ((block.weights * block.slope).to(tl.bfloat16),))
            tl.store(row_sums + number * BLOCK + lanes, tl.sum(block.logit_grads, 1))


@triton.jit
def _accumulated(
    params: BackwardParams,
    chunk: Chunk,
    stored: tl.tensor,
    operand: PointerOperand,
    place: tl.tuple,
    steps: tl.tuple,
    acc: tl.tensor,
    DEPTH: tl.constexpr,
    TERMS: tl.constexpr,
) -> tl.tensor:
    """Adds the products of a tile's stored blocks with one part of the operand. `steps` is a cursor and a range."""
    batch, head, tile, part = place
    cursor, start, stop = steps
    lanes, first_block = tl.arange(0, BLOCK), chunks.first_block(chunk, params.query, batch, head)
    own_head = pointers.at(operand, batch, head)
    for index in range(start * (BLOCK // DEPTH), stop * (BLOCK // DEPTH)):
        step, within = chunks.step_of(index, DEPTH)
        first, is_partial = block_mask.block_at(params.mask, cursor, step, tile, BLOCK, BLOCK)
        if params.mask.transposed:
            block = first_block + first // BLOCK * chunk.key_blocks + tile
            lhs = [tl.trans(x) for x in chunks.load(stored, block, within + tl.arange(0, DEPTH), lanes, TERMS)]
        else:
            block = first_block + tile * chunk.key_blocks + first // BLOCK
            lhs = chunks.load(stored, block, lanes, within + tl.arange(0, DEPTH), TERMS)
        rhs = pointers.load(operand, own_head, first + within, part, DEPTH, is_partial)
        acc = pointers.accumulate(lhs, rhs, acc, params.precision)
    return acc


@triton.jit
def attention_block_query_grad(
    params: BackwardParams,
    chunk: Chunk,
    ds: tl.tensor,
    slopes: tl.tensor,
    row_sums: tl.tensor,
    query_grad: tl.tensor,
    logit_grads: tl.tensor,
    query_slopes: tl.tensor,
    PARTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    part = tl.program_id(0) % PARTS
    exists, batch, head, tile = chunks.query_tile(chunk, params.query, tl.program_id(0) // PARTS)
    if not exists:
        return
    cursor, count = block_mask.visible_range(params.mask, batch, head, tile, BLOCK, BLOCK)
    place, corner = (batch, head, tile, part), (batch, tile * BLOCK, head, part)
    scale, sizes = score.scale_of(params.score_fn, batch), (params.query.length, params.query.heads)
    zeros = tl.zeros([BLOCK, params.key.width], tl.float32)
    sums = _accumulated(params, chunk, ds, params.key, place, (cursor, 0, count), zeros, DEPTH, params.query.terms)
    pointers.store(query_grad, sizes, corner, sums * scale, params.query.size)
    if slopes is not None:
        sums = _accumulated(params, chunk, slopes, params.key, place, (cursor, 0, count), zeros, DEPTH, 1)
        pointers.store(query_slopes, sizes, corner, sums * scale, params.query.size)
        if part == 0:
            own = row_sums + (chunks.first_block(chunk, params.query, batch, head) + tile * chunk.key_blocks) * BLOCK
            totals = tl.zeros([BLOCK], tl.float32)
            for step in range(count):
                first = block_mask.block_at(params.mask, cursor, step, tile, BLOCK, BLOCK)[0]
                totals += tl.load(own + first + tl.arange(0, BLOCK))
            store_sums(params, logit_grads, (batch, head, tile), totals)


@triton.jit
def _sum_over_group(
    params: BackwardParams,
    chunk: Chunk,
    stored: tl.tensor,
    operand: PointerOperand,
    place: tl.tuple,
    result: tl.tuple,
    DEPTH: tl.constexpr,
    ADDS: tl.constexpr,
) -> None:
    """`result` is dK or dV, and its factor."""
    group, tile, part = place
    heads, first_tile = params.query.heads // chunk.group_size, chunks.corner(chunk)[1]
    batch, key_head = divide(group, heads)
    acc, seen = tl.zeros([BLOCK, operand.width], tl.float32), 0
    for head in range(key_head * chunk.group_size, (key_head + 1) * chunk.group_size):
        start = 0
        cursor, stop = block_mask.visible_range(params.mask, batch, head, tile, BLOCK, BLOCK)
        if ADDS:
            start = block_mask.steps_before(params.mask, cursor, stop, first_tile)
            stop = block_mask.steps_before(params.mask, cursor, stop, first_tile + chunk.tiles)
        own, steps = (batch, head, tile, part), (cursor, start, stop)
        acc = _accumulated(params, chunk, stored, operand, own, steps, acc, DEPTH, params.query.terms)
        seen += stop - start
    if not ADDS or seen > 0:
        corner = (batch, tile * BLOCK, key_head, part)
        pointers.store(result[0], (params.key.length, heads), corner, acc * result[1], operand.size, ADDS)


@triton.jit
def attention_block_key_value_grads(
    params: BackwardParams,
    chunk: Chunk,
    weights: tl.tensor,
    ds: tl.tensor,
    key_grad: tl.tensor,
    value_grad: tl.tensor,
    PARTS: tl.constexpr,
    DEPTH: tl.constexpr,
    ADDS: tl.constexpr,
) -> None:
    """A CTA makes one part of either gradient. It `ADDS` where a group has several chunks."""
    EVERY: tl.constexpr = PARTS[0] + PARTS[1]
    group, tile = divide(tl.program_id(0) // EVERY, chunk.key_blocks)
    group, part = group + chunks.corner(chunk)[0], tl.program_id(0) % EVERY
    if group >= chunk.all_groups:
        return
    batch = divide(group * chunk.group_size, params.query.heads)[0]
    if part < PARTS[0]:
        scale = score.scale_of(params.score_fn, batch)
        _sum_over_group(params, chunk, ds, params.query, (group, tile, part), (key_grad, scale), DEPTH, ADDS)
    else:
        place, gain = (group, tile, part - PARTS[0]), score.output_gain(params.score_fn, batch, 0)
        _sum_over_group(params, chunk, weights, params.output_grad, place, (value_grad, gain), DEPTH, ADDS)
