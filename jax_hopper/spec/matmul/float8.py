"""A product in float8, by DeepSeek-V3's recipe, as the quantising of its operands and then a block-scaled product."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_hopper.spec import blocks
from jax_hopper.spec.matmul.params import MatmulSpec, group_bounds, group_tiles

BLOCK = 128
DTYPE = jnp.dtype(jnp.float8_e4m3fn)
# What a block's largest magnitude becomes. Float8 is relatively finest just under a power of two.
TOP = 256.0
MANTISSA = 0x7FFFFF  # Of a float32.
MOST_SCALE = float(jnp.finfo(jnp.bfloat16).max) / TOP  # So that no weight is rounded up to infinity.


class Operand(NamedTuple):
    """Its values come out as [..., across, K], with K padded to whole blocks, and its scales likewise."""

    array: jax.Array
    is_k_first: bool
    is_weight: bool  # Its blocks are square. Otherwise they are one wide.
    rows: jax.Array | None  # Those that are read, in their order. One past the end reads zeros.

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the values."""
        *leading, rows, columns = self.array.shape
        across, k = (rows if self.rows is None else len(self.rows), columns)[:: -1 if self.is_k_first else 1]
        return *leading, across, -(-k // BLOCK) * BLOCK


type Quantize = Callable[[Operand], tuple[jax.Array, jax.Array]]


def by_xla(operand: Operand) -> tuple[jax.Array, jax.Array]:
    array = operand.array
    if operand.rows is not None:
        array = jnp.take(array, operand.rows, -2, mode="fill", fill_value=0)
    array = array.mT if operand.is_k_first else array
    array = jnp.pad(array, [(0, whole - size) for size, whole in zip(array.shape, operand.shape, strict=True)])
    block = *[1] * (array.ndim - 2), BLOCK if operand.is_weight else 1, BLOCK
    values, scales, _ = blocks.quantized(block, DTYPE, array, scale_of=functools.partial(_scale, operand.is_weight))
    return values, scales


def _scale(is_weight: bool, largest: jax.Array) -> jax.Array:
    """The weights' is rounded up to a power of two, so that their rounding stays put from one step to the next."""
    if not is_weight:
        return largest / TOP
    bits = jax.lax.bitcast_convert_type(largest / TOP, jnp.int32)
    power = jax.lax.bitcast_convert_type(bits + MANTISSA & ~MANTISSA, jnp.float32)
    return jnp.where(jnp.isfinite(largest), jnp.minimum(power, MOST_SCALE), jnp.nan)


def quantized(spec: MatmulSpec, quantize: Quantize = by_xla) -> MatmulSpec:
    """Any other product stays as it is."""
    if spec.float8 is None or 0 in (*spec.shape, spec.k):
        return spec
    inputs, indices = spec.inputs, spec.indices
    sides = [
        Operand(inputs.lhs, spec.lhs_transposed, spec.float8[0], indices.lhs),
        Operand(inputs.rhs, not spec.rhs_transposed, spec.float8[1], indices.rhs),
    ]
    if spec.ragged == "k":
        assert inputs.group_sizes is not None
        sizes, rows = _in_whole_blocks(inputs.group_sizes, spec.k)
        inputs, sides = inputs._replace(group_sizes=sizes), [_reading(operand, rows) for operand in sides]
    (lhs, lhs_scales), (rhs, rhs_scales) = (_with_even_blocks(operand, quantize) for operand in sides)
    inputs = inputs._replace(lhs=lhs, rhs=rhs, lhs_block_scales=lhs_scales, block_scales=rhs_scales)
    changes: Any = {"lhs_transposed": False, "rhs_transposed": True, "indices": indices._replace(lhs=None, rhs=None)}
    return dataclasses.replace(spec, inputs=inputs, float8=None, **changes)


def types_of(spec: MatmulSpec) -> MatmulSpec:
    """As `quantized`, for what reads shapes alone."""

    def zeros(operand: Operand) -> tuple[jax.Array, jax.Array]:
        values, scales = jax.eval_shape(lambda: by_xla(operand))
        return jnp.zeros_like(values), jnp.zeros_like(scales)

    return quantized(spec, zeros)


def _with_even_blocks(operand: Operand, quantize: Quantize) -> tuple[jax.Array, jax.Array]:
    (values, scales), across = quantize(operand), operand.shape[-2]
    if operand.is_weight and math.gcd(across, BLOCK) not in (across, BLOCK):
        scales = blocks.cut_evenly(-2, across, BLOCK, scales)
    return values, scales


def _in_whole_blocks(sizes: jax.Array, length: int) -> tuple[jax.Array, jax.Array]:
    """The sizes of groups that are padded so that no block spans two, and for each of their rows its source."""
    bounds = group_bounds(sizes, length)
    padded = -(-jnp.diff(bounds) // BLOCK) * BLOCK
    count = length // BLOCK + min(sizes.shape[-1], length)
    start, stop = (x[..., None] for x in group_tiles(bounds[..., :-1], bounds[..., 1:], BLOCK, count))
    rows = start + jnp.arange(BLOCK, dtype=jnp.int32).reshape((1,) * (start.ndim - 1) + (BLOCK,))
    return padded, jax.lax.collapse(jnp.where(rows < stop, rows, jnp.iinfo(jnp.int32).max), -2)


def _reading(operand: Operand, rows: jax.Array) -> Operand:
    if math.prod(rows.shape[:-1]) > 1:
        # Each element of a batch has groups of its own.
        taken = jnp.take_along_axis(operand.array, rows[..., None, :, None], -2, mode="fill", fill_value=0)
        return operand._replace(array=taken)
    if operand.rows is not None:
        rows = jnp.take(operand.rows, rows, mode="fill", fill_value=operand.array.shape[-2])
    return operand._replace(rows=rows.ravel())
