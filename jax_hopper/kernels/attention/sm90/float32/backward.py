"""The backward kernels: one owns queries and gives dQ, and one owns keys and gives dK and dV.

Tensor cores truncate as they add, and there are no registers for a second accumulator. So a consumer adds its sums to
the result every few steps, and starts anew.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from jax_hopper.kernels.attention import score
from jax_hopper.kernels.attention.block_mask import BlockMask
from jax_hopper.kernels.attention.gradients.kernels import Recomputed, from_products, load_for_scores
from jax_hopper.kernels.attention.preprocess import Statistics
from jax_hopper.kernels.attention.score import ScoreFunction
from jax_hopper.kernels.attention.sm90.float32.pipelines import Operands, Pipelines, run
from jax_hopper.kernels.attention.sm90.operands import Dense
from jax_hopper.kernels.sm90 import fragments


class Params(NamedTuple):
    statistics: Statistics
    mask: BlockMask
    score_fn: ScoreFunction


@gluon.jit
def _recompute(
    pipelines: Pipelines, params: Params, place: gl.tuple, step: gl.tensor, CONFIG: gl.constexpr, INDEX: gl.constexpr
) -> Recomputed:
    batch, row, _ = place
    head, column, is_partial = pipelines.block(step)
    products = pipelines.start_product(0, INDEX, step, params.mask.transposed)
    pipelines.visited[1].consumer_wait(step)
    dp = pipelines.start_product(1, INDEX, step)
    pairs = (batch, head) + fragments.coordinates(row, column, CONFIG.block)
    products, dp = warpgroup_mma_wait(0, deps=[products, dp])
    return from_products(params, pairs, (column, is_partial), load_for_scores(params, pairs), products, dp)


@gluon.jit
def _write(result: Dense, place: gl.tuple, first_step: gl.tensor, sums: gl.tensor) -> None:
    if first_step > 0:
        sums += result.load(*place, 0, sums)
    result.store(*place, 0, sums)


@gluon.jit
def _query_consumer(
    pipelines: Pipelines, params: Params, outputs: gl.tuple, heads: gl.tensor, CONFIG: gl.constexpr, INDEX: gl.constexpr
) -> None:
    PER_ROW: gl.constexpr = gl.SliceLayout(1, fragments.layout(CONFIG.block))
    keys, values = pipelines.visited
    steps, batch, head, row = pipelines.tile(INDEX)
    query_grad, query_slopes = [Dense(x, params.mask.rows, heads, CONFIG.sizes[0]) for x in (outputs[0], outputs[2])]
    place, scale = (batch, row, head), score.scale_of(params.score_fn, batch)
    slopes, grad_sums = fragments.zeros(CONFIG.widths[0]), gl.zeros([fragments.ROWS], gl.float32, PER_ROW)
    for first in range(0, steps, CONFIG.steps_in_a_sum):
        dq = fragments.zeros(CONFIG.widths[0])
        for step in range(first, gl.minimum(first + CONFIG.steps_in_a_sum, steps)):
            block = _recompute(pipelines, params, place, step, CONFIG, INDEX)
            values.consumer_release(step)
            ds = pipelines.in_terms(0, step, block.logit_grads * block.slope)
            weights = fragments.as_lhs(fragments.pack(block.weights * block.slope, gl.bfloat16), keys.tile(step))
            dq = pipelines.start_sum(0, step, ds, dq)
            slopes = warpgroup_mma(weights, keys.tile(step), slopes, is_async=True)
            grad_sums += gl.sum(block.logit_grads, 1)
            dq, slopes = warpgroup_mma_wait(0, deps=(dq, slopes, weights) + ds)[:2]
            keys.consumer_release(step)
        _write(query_grad, place, first, dq * scale)
    query_slopes.store(*place, 0, slopes * scale)
    rows, length = row + gl.arange(0, fragments.ROWS, PER_ROW), params.mask.rows
    gl.store(outputs[1] + (batch * heads + head).to(gl.int64) * length + rows, grad_sums, rows < length)


@gluon.jit
def _key_consumer(
    pipelines: Pipelines, params: Params, outputs: gl.tuple, heads: gl.tensor, CONFIG: gl.constexpr, INDEX: gl.constexpr
) -> None:
    queries, output_grads = pipelines.visited
    steps, batch, head, row = pipelines.tile(INDEX)
    key_grad, value_grad = [Dense(outputs[x], params.mask.rows, heads, CONFIG.sizes[x]) for x in (0, 1)]
    place = (batch, row, head)
    # A split that has no steps writes zeros.
    for first in range(0, gl.maximum(steps, 1), CONFIG.steps_in_a_sum):
        dk, dv = fragments.zeros(CONFIG.widths[0]), fragments.zeros(CONFIG.widths[1])
        for step in range(first, gl.minimum(first + CONFIG.steps_in_a_sum, steps)):
            block = _recompute(pipelines, params, place, step, CONFIG, INDEX)
            ds = pipelines.in_terms(0, step, block.logit_grads * block.slope)
            kept = pipelines.in_terms(1, step, block.kept)
            dk, dv = pipelines.start_sum(0, step, ds, dk), pipelines.start_sum(1, step, kept, dv)
            dk, dv = warpgroup_mma_wait(0, deps=(dk, dv) + ds + kept)[:2]
            queries.consumer_release(step)
            output_grads.consumer_release(step)
        _write(key_grad, place, first, dk * score.scale_of(params.score_fn, batch))
        _write(value_grad, place, first, dv * score.output_gain(params.score_fn, batch, head))


@gluon.jit
def hopper_attention_float32_query_grad(
    operands: Operands,
    params: Params,
    query_grad: gl.tensor,
    logit_grads: gl.tensor,
    query_slopes: gl.tensor,
    CONFIG: gl.constexpr,
) -> None:
    """With the two sums for `delta_error`."""
    run(_query_consumer, operands, params, (query_grad, logit_grads, query_slopes), CONFIG)


@gluon.jit
def hopper_attention_float32_key_value_grads(
    operands: Operands, params: Params, key_grad: gl.tensor, value_grad: gl.tensor, CONFIG: gl.constexpr
) -> None:
    run(_key_consumer, operands, params, (key_grad, value_grad), CONFIG)
