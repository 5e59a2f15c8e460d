"""The forward kernel. A CTA attends for one tile of queries of one head."""

import triton
import triton.language as tl

from jax_hopper.kernels.attention import block_mask, pointers, score, softmax
from jax_hopper.kernels.attention.block_mask import BlockMask
from jax_hopper.kernels.attention.lookups import look_up
from jax_hopper.kernels.attention.pointers import PointerOperand
from jax_hopper.kernels.attention.score import ScoreFunction
from jax_hopper.kernels.attention.tiling import query_tile


@triton.jit
def portable_attention_forward(
    query: PointerOperand,
    key: PointerOperand,
    value: PointerOperand,
    mask: BlockMask,
    score_fn: ScoreFunction,
    log_sums: tl.tensor,
    shifts: tl.tensor,
    output: tl.tensor,
    remainder: tl.tensor,
    max_logits: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PARTS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    batch, head, tile, part = query_tile(query, BLOCK_M, PARTS)
    rows = tile * BLOCK_M + tl.arange(0, BLOCK_M)
    queries = pointers.load(query, pointers.at(query, batch, head), tile * BLOCK_M, part, BLOCK_M)
    key_head, value_head = pointers.at(key, batch, head), pointers.at(value, batch, head)
    scale, key_scale = score.scale_of(score_fn, batch), score.key_scale_of(score_fn, batch, head // key.group_size)
    row_max = tl.full([BLOCK_M], float("-inf"), tl.float32)
    if score_fn.sinks is not None:
        row_max = tl.zeros([BLOCK_M], tl.float32) + look_up(score_fn.sinks, batch, head)
    row_sum, shift = tl.full([BLOCK_M], 1.0, tl.float32), tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, value.width], tl.float32)
    # The row max may be a sink's.
    rounded_row_sum, largest = row_sum, tl.full([BLOCK_M], float("-inf"), tl.float32)
    cursor, steps = block_mask.block_range(mask, batch, head, tile, BLOCK_M, BLOCK_N)
    for step in range(steps):
        first, is_partial = block_mask.block_at(mask, cursor, step, tile, BLOCK_M, BLOCK_N)
        columns = first + tl.arange(0, BLOCK_N)[None, :]
        keys = pointers.load(key, key_head, first, part, BLOCK_N)
        values = pointers.load(value, value_head, first, part, BLOCK_N, is_partial).part.to(queries.part.dtype)
        bias = score.load_bias(score_fn, batch, head, rows[:, None], columns)
        scores = score.apply(score_fn, scale, pointers.product(key, queries, keys, PRECISION) * key_scale, bias)[0]
        scores = score.modified(score_fn, (batch, head, rows[:, None], columns), scores)
        if is_partial:
            scores = block_mask.apply(mask, (batch, head, first), rows[:, None], columns, scores)
        if max_logits is not None:
            largest = tl.maximum(largest, tl.max(scores, 1))
        state, weights, rescale = softmax.update((row_max, row_sum, shift), scores, score_fn.unit_log2)
        row_max, row_sum, shift = state
        if remainder is not None:
            rounded_row_sum = rounded_row_sum * rescale + tl.sum(weights.to(values.dtype).to(tl.float32), 1)
        if score_fn.dropout is not None:
            weights = tl.where(score.is_kept(score_fn.dropout, batch, head, rows[:, None], columns), weights, 0.0)
        if remainder is None:
            acc = tl.dot(weights.to(values.dtype), values, acc * rescale[:, None], input_precision=PRECISION)
        else:
            # Tensor cores truncate as they add, which would shrink a long sum by more than the remainder holds.
            acc = tl.fma(acc, tl.broadcast_to(rescale[:, None], acc.shape), tl.dot(weights.to(values.dtype), values))
    gain = score.output_gain(score_fn, batch, head // key.group_size)
    result = (acc * (gain / tl.where(row_sum == 0, 1.0, row_sum))[:, None]).to(output.dtype.element_ty)
    place = (batch, tile * BLOCK_M, head, part)
    pointers.store(output, (query.length, query.heads), place, result, value.size)
    if remainder is not None:
        mean = acc * (gain / tl.where(row_sum == 0, 1.0, rounded_row_sum))[:, None]
        pointers.store(remainder, (query.length, query.heads), place, mean - result.to(tl.float32), value.size)
    places = (batch * query.heads + head).to(tl.int64) * query.length + rows
    if part == 0:
        tl.store(log_sums + places, tl.log(row_sum), rows < query.length)
        tl.store(shifts + places, shift, rows < query.length)
        if max_logits is not None:
            # A maximum passes over NaN.
            tl.store(max_logits + places, tl.where(row_sum == row_sum, largest, row_sum), rows < query.length)
