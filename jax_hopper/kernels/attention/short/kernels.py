"""The kernels. No two sequences share a product, so a NaN in one reaches no other.

A CTA has whole rows of scores. The backward kernel therefore takes their softmax and their `delta` itself, and gives
all three gradients. That reads each operand once, and needs nothing from the forward pass.
"""

import triton
import triton.language as tl

from jax_hopper.kernels.attention import block_mask, forward_params, pointers, score, softmax
from jax_hopper.kernels.attention.forward_params import ForwardParams
from jax_hopper.kernels.attention.gradients.kernels import BackwardParams, load_side
from jax_hopper.kernels.attention.lookups import look_up
from jax_hopper.kernels.common.strided import Strided, divide


@triton.jit
def attention_short_forward(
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
    # Neighbours take neighbouring heads, which lie side by side in memory.
    rest, head = divide(tl.program_id(0), params.query.heads)
    batch, tile = divide(rest, tl.cdiv(params.query.length, BLOCK_M))
    queries = pointers.load_at(params.query, (batch, tile * BLOCK_M, head, 0), BLOCK_M)
    keys, values = [pointers.load_at(x, (batch, 0, head, 0), BLOCK_N) for x in (params.key, params.value)]
    pairs = (batch, head, tile * BLOCK_M + tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_N)[None, :])
    scores = forward_params.scores(params, pairs, (0, True), queries, keys)
    state = forward_params.first_state(params, batch, head, BLOCK_M)
    state, weights, sink_weight = softmax.update(state, scores, params.score_fn.unit_log2)
    rounded = weights.to(values.part.dtype)
    per_row = (state[1], sink_weight + tl.sum(rounded.to(tl.float32), 1), state[2], tl.max(scores, 1))
    kept = score.dropped(params.score_fn, pairs, rounded, 0.0)[0].to(rounded.dtype)
    outputs = (log_sums, shifts, output, remainder, max_logits)
    for part in range(PARTS):
        acc = tl.dot(kept, pointers.part_of(params.value, values, part), input_precision=params.precision)
        forward_params.store(params, outputs, (batch, tile * BLOCK_M, head, part), acc, per_row)


@triton.jit
def _weights_and_grads(
    params: BackwardParams, residual_grad: Strided, pairs: tl.tuple, own: tl.tuple, visited: tl.tuple
) -> tuple[tl.tensor, tl.tensor]:
    """The weights after dropout, but before its gain; and the gradients of the scaled products."""
    batch, head, rows, columns = pairs
    bias = score.load_bias(params.score_fn, *pairs)
    products = pointers.product(params.key, visited[0], own[0], params.precision)
    dp = pointers.product(params.value, visited[1], own[1], params.precision)
    unmodified, slope = score.apply(params.score_fn, score.scale_of(params.score_fn, batch), products, bias)
    scores = score.modified(params.score_fn, pairs, unmodified)
    scores = block_mask.apply(params.mask, (batch, head, 0), rows, columns, scores)
    state = forward_params.first_state(params, batch, head, rows.shape[0])
    state, weights, sink_weight = softmax.update(state, scores, params.score_fn.unit_log2)
    normaliser = tl.where(state[1] == 0, 0.0, 1 / state[1])
    weights *= normaliser[:, None]
    kept, dp = score.dropped(params.score_fn, pairs, weights, dp)
    due = 0.0
    if residual_grad is not None:
        due = tl.where(normaliser[:, None] == 0, 0.0, look_up(residual_grad, batch, head, rows))
    deltas = tl.sum(weights * dp, 1, keep_dims=True) - due
    grads = weights * (dp - deltas)
    if params.precision is not None:
        # The rounding of `delta` would show in float32, so the row is made to add up as it should.
        grads -= weights * (tl.sum(grads, 1, keep_dims=True) - (sink_weight * normaliser)[:, None] * deltas - due)
    return kept, grads * score.through_mod(params.score_fn, pairs, unmodified, weights, slope)


@triton.jit
def attention_short_backward(
    params: BackwardParams,
    residual_grad: Strided,
    sizes: tl.tuple,
    query_grad: tl.tensor,
    key_grad: tl.tensor,
    value_grad: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PARTS: tl.constexpr,
    HAS_ONE_STEP: tl.constexpr,
) -> None:
    """Each step takes a tile of queries of one head of a GQA group. Several splits may share those steps.

    With a head in `PARTS` there are no registers for sums over steps, so each split has one.
    """
    tl.static_assert(HAS_ONE_STEP or PARTS == 1)
    key_heads, group, splits, steps_each = sizes
    batch, own_head = divide(tl.program_id(0), key_heads * splits)
    key_head, split = divide(own_head, splits)
    own = load_side(params, (batch, 0, key_head * group, 0), BLOCK_N, True)
    scale, query_sizes = score.scale_of(params.score_fn, batch), (params.query.length, params.query.heads)
    for_keys = (key_grad, value_grad), (params.key.length, key_heads * splits), (batch, 0, own_head)
    dk = tl.zeros([BLOCK_N, params.key.width], tl.float32)
    dv = tl.zeros([BLOCK_N, params.value.width], tl.float32)
    left = group * tl.cdiv(params.query.length, BLOCK_M) - split * steps_each
    # Without a loop, all four loads overlap, and half the registers do.
    for step in range(1 if HAS_ONE_STEP else tl.minimum(steps_each, left)):
        tile, offset = divide(split * steps_each + step, group)
        head = key_head * group + offset
        visited = load_side(params, (batch, tile * BLOCK_M, head, 0), BLOCK_M, False)
        pairs = (batch, head, tile * BLOCK_M + tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_N)[None, :])
        weights, ds = [x.to(own[0].part.dtype) for x in _weights_and_grads(params, residual_grad, pairs, own, visited)]
        for part in range(PARTS):
            output_grads = pointers.part_of(params.output_grad, visited[1], part)
            new_dv = tl.dot(tl.trans(weights), output_grads, dv, input_precision=params.precision)
            queries = pointers.part_of(params.query, visited[0], part)
            new_dk = tl.dot(tl.trans(ds), queries, dk, input_precision=params.precision)
            if HAS_ONE_STEP:
                _store_key_grads(params, for_keys, part, new_dk * scale, new_dv)
            else:
                dk, dv = new_dk, new_dv
            dq = tl.dot(ds, pointers.part_of(params.key, own[0], part), input_precision=params.precision)
            pointers.store(query_grad, query_sizes, (batch, tile * BLOCK_M, head, part), dq * scale, params.query.size)
    if not HAS_ONE_STEP:
        _store_key_grads(params, for_keys, 0, dk * scale, dv)


@triton.jit
def _store_key_grads(params: BackwardParams, where: tl.tuple, part: tl.tensor, dk: tl.tensor, dv: tl.tensor) -> None:
    arrays, sizes, corner = where
    pointers.store(arrays[0], sizes, corner + (part,), dk, params.key.size)
    gain = score.output_gain(params.score_fn, corner[0], 0)
    pointers.store(arrays[1], sizes, corner + (part,), dv * gain, params.value.size)
