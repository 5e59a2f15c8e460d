"""What the plain Triton forward kernels share: their parameters, a block of scores, and the epilogue."""

import math
from typing import Any, NamedTuple

import jax
import triton
import triton.language as tl

from jax_hopper.kernels.attention import block_mask, dense_mask, padding, pointers, results, score
from jax_hopper.kernels.attention.block_mask import BlockMask
from jax_hopper.kernels.attention.lookups import look_up
from jax_hopper.kernels.attention.pointers import LoadedTile, PointerOperand
from jax_hopper.kernels.attention.score import ScoreFunction
from jax_hopper.kernels.attention.summaries import summarise
from jax_hopper.kernels.attention.tiling import TileConfig
from jax_hopper.spec.attention import pages
from jax_hopper.spec.attention.params import ForwardSpec, saved_types
from jax_hopper.toolchain import launch
from jax_hopper.toolchain.target import Target

OUTPUTS = ("log_sums", "shifts", "output", "remainder", "max_logits")


class ForwardParams(NamedTuple):
    query: PointerOperand
    key: PointerOperand
    value: PointerOperand
    scales: pointers.TokenScales
    mask: BlockMask
    score_fn: ScoreFunction
    precision: tl.constexpr


def of(spec: ForwardSpec, target: Target, tile: tuple[int, int] | None) -> ForwardParams:
    """Without a `tile`, the mask lists no blocks."""
    options, summary = spec.options, summarise(target, spec.options, spec.inputs)
    inputs = dense_mask.with_mask_checked(summary.packed, spec.inputs)
    if inputs.page_table is not None:
        inputs = inputs._replace(page_table=pages.live_table(options, inputs))
    masking = summary, options, inputs, inputs.batch
    # A NaN in a hidden query or key is masked with its score. Only values need their padding zeroed.
    operands = pointers.qkv(options, inputs, inputs.batch, (None, None, padding.live_keys(summary, options, inputs)))
    query, key, value = (pointers.split(spec, x) for x in operands)
    return ForwardParams(
        *(query, key, value, pointers.token_scales(inputs, (key, value), inputs.batch)),
        block_mask.for_tiles(target, *masking, tile, transposed=False) if tile else block_mask.elementwise(*masking),
        score.function_of(options, inputs, inputs.batch),
        tl.constexpr(pointers.precision(spec)),
    )


def output_types(spec: ForwardSpec) -> dict[str, jax.ShapeDtypeStruct]:
    """Of those `OUTPUTS` that are written."""
    largest = {name: spec.wanted[name] for name in spec.wanted.keys() & {"max_logits"}}
    return saved_types(spec.inputs, spec.with_remainder) | largest


def run(
    kernel: Any, spec: ForwardSpec, target: Target, params: ForwardParams, config: TileConfig, ctas_each: int
) -> dict[str, jax.Array]:
    """Launches a kernel that has so many CTAs for each tile of queries."""
    outputs, parts = output_types(spec), pointers.parts(params.value)
    unwritten: dict[str, Any] = {name: None for name in OUTPUTS if name not in outputs}
    tiles = math.prod(spec.inputs.batch) * params.query.heads * triton.cdiv(params.query.length, config.block_m)
    arguments = {"params": params, "PARTS": parts, **unwritten, **config.launch_arguments()}
    return results.with_residual(
        spec, launch.launch(kernel, target, ctas=tiles * ctas_each, outputs=outputs, **arguments)
    )


@triton.jit
def first_state(params: ForwardParams, batch: tl.tensor, head: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """Of `softmax.update`."""
    row_max = tl.full([ROWS], float("-inf"), tl.float32)
    if params.score_fn.sinks is not None:
        row_max = tl.zeros([ROWS], tl.float32) + look_up(params.score_fn.sinks, batch, head)
    return row_max, tl.full([ROWS], 1.0, tl.float32), tl.zeros([ROWS], tl.float32)


@triton.jit
def scores(params: ForwardParams, pairs: tl.tuple, block: tl.tuple, queries: LoadedTile, keys: LoadedTile) -> tl.tensor:
    """`pairs` is the batch, the head, the rows and the columns. `block` comes from `block_mask.block_at`."""
    bias = score.load_bias(params.score_fn, *pairs)
    products = pointers.product(params.key, queries, keys, params.precision)
    products *= score.key_scale_of(params.score_fn, pairs[0], pairs[1] // params.key.group_size)
    if params.scales.key is not None:
        products *= pointers.load_scales_as_row(params.scales.key, pairs[:2], block[0], products.shape[1])
    return from_products(params, pairs, block, bias, products)


@triton.jit
def from_products(
    params: ForwardParams, pairs: tl.tuple, block: tl.tuple, bias: tl.tensor, products: tl.tensor
) -> tl.tensor:
    batch, head, rows, columns = pairs
    first, is_partial = block
    unmodified = score.apply(params.score_fn, score.scale_of(params.score_fn, batch), products, bias)[0]
    modified = score.modified(params.score_fn, pairs, unmodified)
    if is_partial:
        modified = block_mask.apply(params.mask, (batch, head, first), rows, columns, modified)
    return modified


@triton.jit
def store(params: ForwardParams, outputs: tl.tuple, place: tl.tuple, acc: tl.tensor, per_row: tl.tuple) -> None:
    """`place` is the batch, the first row, the head and the part."""
    batch, first, head, part = place
    row_sum, rounded_row_sum, shift, largest = per_row
    length, heads = params.query.length, params.query.heads
    gain = score.output_gain(params.score_fn, batch, head // params.key.group_size)
    result = (acc * (gain / tl.where(row_sum == 0, 1.0, row_sum))[:, None]).to(outputs[2].dtype.element_ty)
    pointers.store(outputs[2], (length, heads), place, result, params.value.size)
    if outputs[3] is not None:
        mean = acc * (gain / tl.where(row_sum == 0, 1.0, rounded_row_sum))[:, None]
        pointers.store(outputs[3], (length, heads), place, mean - result.to(tl.float32), params.value.size)
    if part == 0:
        rows = first + tl.arange(0, acc.shape[0])
        store_per_row(outputs, batch * heads + head, rows, length, (row_sum, shift, largest))


@triton.jit
def store_per_row(
    outputs: tl.tuple, batch_head: tl.tensor, rows: tl.tensor, length: tl.tensor, per_row: tl.tuple
) -> None:
    row_sum, shift, largest = per_row
    places = batch_head.to(tl.int64) * length + rows
    tl.store(outputs[0] + places, tl.log(row_sum), rows < length)
    tl.store(outputs[1] + places, shift, rows < length)
    if outputs[4] is not None:
        # A maximum passes over NaN.
        tl.store(outputs[4] + places, tl.where(row_sum == row_sum, largest, row_sum), rows < length)
