"""The forward kernel. A CTA attends for one tile of queries of one head."""

import triton
import triton.language as tl

from jax_hopper.kernels.attention import block_mask, forward_params, pointers, score, softmax
from jax_hopper.kernels.attention.forward_params import ForwardParams
from jax_hopper.kernels.attention.tiling import query_tile


@triton.jit
def portable_attention_forward(
    params: ForwardParams,
    log_sums: tl.tensor,
    shifts: tl.tensor,
    output: tl.tensor,
    remainder: tl.tensor,
    max_logits: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    batch, head, tile, part = query_tile(params.query, BLOCK_M, PARTS)
    corner = (batch, tile * BLOCK_M, head, part)
    rows = tile * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    queries = pointers.load_at(params.query, corner, BLOCK_M)
    DTYPE: tl.constexpr = queries.part.dtype
    key_head, value_head = pointers.at(params.key, batch, head), pointers.at(params.value, batch, head)
    row_max, row_sum, shift = forward_params.first_state(params, batch, head, BLOCK_M)
    acc = tl.zeros([BLOCK_M, params.value.width], tl.float32)
    # The row max may be a sink's.
    rounded_row_sum, largest = row_sum, tl.full([BLOCK_M], float("-inf"), tl.float32)
    cursor, steps = block_mask.block_range(params.mask, batch, head, tile, BLOCK_M, BLOCK_N)
    for step in range(steps):
        first, is_partial = block_mask.block_at(params.mask, cursor, step, tile, BLOCK_M, BLOCK_N)
        pairs = (batch, head, rows, first + tl.arange(0, BLOCK_N)[None, :])
        keys = pointers.load(params.key, key_head, first, part, BLOCK_N)
        values = pointers.load(params.value, value_head, first, part, BLOCK_N, is_partial)
        if params.scales.value is not None:
            scaled = values.part.to(tl.float32) * pointers.load_scales(params.scales.value, pairs[:2], first, BLOCK_N)
            values = pointers.LoadedTile(scaled.to(DTYPE), values.rows, values.exist, None)
        scores = forward_params.scores(params, pairs, (first, is_partial), queries, keys)
        if max_logits is not None:
            largest = tl.maximum(largest, tl.max(scores, 1))
        state, weights, rescale = softmax.update((row_max, row_sum, shift), scores, params.score_fn.unit_log2)
        row_max, row_sum, shift = state
        if remainder is not None:
            rounded_row_sum = rounded_row_sum * rescale + tl.sum(weights.to(DTYPE).to(tl.float32), 1)
        if params.score_fn.dropout is not None:
            weights = tl.where(score.is_kept(params.score_fn.dropout, *pairs), weights, 0.0)
        terms = pointers.in_terms(weights, params.query)
        if remainder is None:
            acc = pointers.accumulate(terms, values, acc * rescale[:, None], params.precision)
        else:
            # Tensor cores truncate as they add, which would shrink a long sum by more than the remainder holds.
            acc = tl.fma(acc, tl.broadcast_to(rescale[:, None], acc.shape), tl.dot(terms[0], values.part))
    per_row = (row_sum, rounded_row_sum, shift, largest)
    forward_params.store(params, (log_sums, shifts, output, remainder, max_logits), corner, acc, per_row)
