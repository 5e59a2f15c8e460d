"""The pass that quantises an operand of a float8 product. It also gathers its rows, and turns it so that K is last."""

import math

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jax_hopper.kernels.common.strided import divide
from jax_hopper.spec.matmul import float8
from jax_hopper.toolchain.launch import launch
from jax_hopper.toolchain.target import Target

_BLOCK = tl.constexpr(float8.BLOCK)
_TOP, _MANTISSA = tl.constexpr(float8.TOP), tl.constexpr(float8.MANTISSA)
_LEAST_SCALE, _MOST_SCALE = tl.constexpr(float(jnp.finfo(jnp.float32).tiny)), tl.constexpr(float8.MOST_SCALE)
# A tile of activations is this wide, so that an SM holds several.
_ACROSS = 64


def quantize(target: Target, operand: float8.Operand) -> tuple[jax.Array, jax.Array]:
    (*leading, across, k), (rows, columns) = operand.shape, operand.array.shape[-2:]
    width, alignment = float8.BLOCK if operand.is_weight else _ACROSS, math.gcd(columns, 8)
    tiles, blocks = triton.cdiv(across, width), k // float8.BLOCK
    written = launch(
        matmul_quantize,
        target,
        ctas=math.prod(leading) * tiles * blocks,
        warps=width // 16,
        source=operand.array,
        order=operand.rows,
        sizes=(rows, columns // alignment, rows if operand.rows is None else len(operand.rows), across, tiles, blocks),
        outputs={
            "values": jax.ShapeDtypeStruct(operand.shape, float8.DTYPE),
            "scales": jax.ShapeDtypeStruct((*leading, blocks, tiles if operand.is_weight else across), jnp.float32),
        },
        IS_K_FIRST=operand.is_k_first,
        IS_WEIGHT=operand.is_weight,
        WIDTH=width,
        ALIGNMENT=alignment,
    )
    # The product reads them as they were written, and XLA cancels the two transpositions.
    return written["values"], written["scales"].mT


@triton.jit
def matmul_quantize(
    source: tl.tensor,
    order: tl.tensor,
    sizes: tl.tuple,
    values: tl.tensor,
    scales: tl.tensor,
    IS_K_FIRST: tl.constexpr,
    IS_WEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGNMENT: tl.constexpr,
) -> None:
    """Each CTA takes one block of K. The source's `chunks` are its columns, in units of `ALIGNMENT`."""
    stored_rows, chunks, read_rows, across, tiles, blocks = sizes
    matrix, place = divide(tl.program_id(0), tiles * blocks)
    # Adjacent CTAs read adjacent columns.
    if IS_K_FIRST:
        block, tile = divide(place, tiles)
    else:
        tile, block = divide(place, blocks)
    places, terms = tile * WIDTH + tl.arange(0, WIDTH), block * _BLOCK + tl.arange(0, _BLOCK)
    rows, columns = (terms, places) if IS_K_FIRST else (places, terms)
    if order is not None:
        rows = tl.load(order + rows, rows < read_rows, stored_rows)
    matrix, width = matrix.to(tl.int64), chunks * ALIGNMENT
    exists = (rows[:, None] < stored_rows) & (columns[None, :] < width)
    x = tl.load(source + (matrix * stored_rows + rows[:, None]) * width + columns[None, :], exists, 0.0).to(tl.float32)
    if IS_K_FIRST:
        x = tl.trans(x)
    # As an integer a NaN is the largest, where the maximum of floats would drop it.
    largest = tl.max(tl.abs(x).to(tl.int32, bitcast=True), None if IS_WEIGHT else 1, keep_dims=True)
    is_finite = largest < 0x7F800000
    scale = tl.maximum(largest.to(tl.float32, bitcast=True) * (1 / _TOP), _LEAST_SCALE)
    if IS_WEIGHT:
        power = (scale.to(tl.int32, bitcast=True) + _MANTISSA & -_MANTISSA - 1).to(tl.float32, bitcast=True)
        scale = tl.minimum(power, _MOST_SCALE)
    # The scale alone carries a NaN, so that a tile of zeros may read any values.
    rounded = tl.where(is_finite, x * (1.0 / scale), 0.0).to(values.dtype.element_ty)
    inside = places[:, None] < across
    tl.store(values + (matrix * across + places[:, None]) * blocks * _BLOCK + terms[None, :], rounded, inside)
    scale = tl.where(is_finite, scale, float("nan"))
    if IS_WEIGHT:
        tl.store(scales + (matrix * blocks + block) * tiles + tile + tl.zeros([1, 1], tl.int32), scale)
    else:
        tl.store(scales + (matrix * blocks + block) * across + places[:, None], scale, inside)
