"""The forward kernel. It owns queries, and visits keys and values."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from jax_hopper.kernels.attention import forward_params, score, softmax
from jax_hopper.kernels.attention.block_mask import BlockMask
from jax_hopper.kernels.attention.lookups import look_up
from jax_hopper.kernels.attention.score import ScoreFunction
from jax_hopper.kernels.attention.sm90.float32.pipelines import Operands, Pipelines, run
from jax_hopper.kernels.attention.sm90.operands import Dense
from jax_hopper.kernels.sm90 import fragments


class Params(NamedTuple):
    mask: BlockMask
    score_fn: ScoreFunction


@gluon.jit
def _consumer(
    pipelines: Pipelines, params: Params, outputs: gl.tuple, heads: gl.tensor, CONFIG: gl.constexpr, INDEX: gl.constexpr
) -> None:
    PER_ROW: gl.constexpr = gl.SliceLayout(1, fragments.layout(CONFIG.block))
    keys, values = pipelines.visited
    steps, batch, head, row = pipelines.tile(INDEX)
    shift, acc = gl.zeros([fragments.ROWS], gl.float32, PER_ROW), fragments.zeros(CONFIG.widths[1])
    row_max, row_sum, largest = shift - float("inf"), shift + 1.0, shift - float("inf")
    if params.score_fn.sinks is not None:
        row_max = shift + look_up(params.score_fn.sinks, batch, head)
    for step in range(steps):
        block = pipelines.block(step)[1:]
        products = pipelines.start_product(0, INDEX, step)
        pairs = (batch, head) + fragments.coordinates(row, block[0], CONFIG.block)
        bias = score.load_bias(params.score_fn, *pairs)
        products = warpgroup_mma_wait(0, deps=[products])
        keys.consumer_release(step)
        scores = forward_params.from_products(params, pairs, block, bias, products)
        if outputs[4] is not None:
            largest = gl.maximum(largest, gl.max(scores, 1))
        state, weights, rescale = softmax.update((row_max, row_sum, shift), scores, params.score_fn.unit_log2)
        row_max, row_sum, shift = state
        terms = pipelines.in_terms(1, step, score.dropped(params.score_fn, pairs, weights, weights)[0])
        values.consumer_wait(step)
        # Tensor cores truncate as they add, so each step has sums of its own.
        sums = warpgroup_mma_wait(0, deps=(pipelines.start_sum(1, step, terms, acc, False),) + terms)[0]
        values.consumer_release(step)
        acc = acc * fragments.along_rows(rescale, acc) + sums
    factors = score.output_gain(params.score_fn, batch, head) / gl.where(row_sum == 0, 1.0, row_sum)
    output = Dense(outputs[2], params.mask.rows, heads, CONFIG.sizes[1])
    output.store(batch, row, head, 0, acc * fragments.along_rows(factors, acc))
    rows = row + gl.arange(0, fragments.ROWS, PER_ROW)
    forward_params.store_per_row(outputs, batch * heads + head, rows, params.mask.rows, (row_sum, shift, largest))


@gluon.jit
def hopper_attention_float32_forward(
    operands: Operands,
    params: Params,
    log_sums: gl.tensor,
    shifts: gl.tensor,
    output: gl.tensor,
    max_logits: gl.tensor,
    CONFIG: gl.constexpr,
) -> None:
    run(_consumer, operands, params, (log_sums, shifts, output, None, max_logits), CONFIG)
