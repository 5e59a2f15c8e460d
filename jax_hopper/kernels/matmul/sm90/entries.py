"""Scales and zero points, as a producer finds them in global memory."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jax_hopper.kernels.common.strided import BatchMap, batch_map, divide, own_batch
from jax_hopper.kernels.matmul.tile_scheduler import WorkTile
from jax_hopper.spec.matmul.params import WRITTEN_TYPES, MatmulSpec


class Entries(NamedTuple):
    """Those of `lhs` have its rows for their columns."""

    base: jax.Array
    batch: BatchMap
    batch_stride: int
    group_stride: int
    column_stride: int
    k_stride: int
    block_columns: int
    last_column: int
    last_k: int
    block_k: gl.constexpr  # None if a block has all of K.
    dtype: gl.constexpr  # Its name, if `base` holds bytes.


def as_bytes(array: jax.Array) -> jax.Array:
    """It copies nothing. XLA keeps two 4-bit numbers in a byte, the first in its low half."""
    if jax.dtypes.itemsize_bits(array.dtype) == 4:
        array = array.reshape(*array.shape[:-1], -1, 2)
    return jax.lax.bitcast_convert_type(array, jnp.uint8)


def block_k(spec: MatmulSpec, array: jax.Array, is_k_last: bool) -> int | None:
    count = array.shape[-1 if is_k_last else -2]
    return None if count == 1 else spec.k // count


def why_not(spec: MatmulSpec, array: jax.Array, is_k_last: bool, step: int) -> str | None:
    """For a kernel that can change its entry only after each `step` of K."""
    if (size := block_k(spec, array, is_k_last)) and size % step:
        return f"takes blocks of all of K, or blocks and a K of multiples of {step}, got a run of {size}"
    return f"takes fewer than 2**31 blocks, got {array.size}" if array.size >= 2**31 else None


def entries(spec: MatmulSpec, array: jax.Array, is_k_last: bool, length: int) -> Entries:
    """`length` is that of the operand's side that is not K."""
    groups, rows, columns = array.shape[-3:]
    if array.dtype.name == "float8_e8m0fnu" or (array.dtype.name in ("int4", "uint4") and columns % 2 == 0):
        base, dtype = as_bytes(array), array.dtype.name
    else:
        is_read = array.dtype in WRITTEN_TYPES or array.dtype.name in ("int8", "uint8", "int32")
        base, dtype = array if is_read else array.astype(jnp.float32), None
    (along, k_stride), (across, column_stride) = ((rows, columns), (columns, 1))[:: -1 if is_k_last else 1]
    strides = math.prod(array.shape[-3:]), rows * columns * (groups > 1), column_stride, k_stride
    sizes = length // across, across - 1, along - 1
    constants = gl.constexpr(block_k(spec, array, is_k_last)), gl.constexpr(dtype)
    return Entries(base, batch_map(array.shape[:-3], spec.batch), *strides, *sizes, *constants)


@gluon.jit
def origin(own: Entries, tile: WorkTile, columns: gl.tensor) -> gl.tensor:
    """The place of each column's first entry."""
    block = gl.minimum(divide(columns, own.block_columns)[0], own.last_column)
    matrix = own_batch(own.batch, tile.batch) * own.batch_stride + tile.group * own.group_stride
    return matrix + block * own.column_stride


@gluon.jit
def _place(own: Entries, first: gl.tensor, along: gl.tensor) -> gl.tensor:
    if own.block_k is not None:
        first += gl.minimum(divide(along, own.block_k)[0], own.last_k) * own.k_stride
    return first


@gluon.jit
def address(own: Entries, first: gl.tensor, along: gl.tensor) -> gl.tensor:
    """Past the end of K, it is that of the last entry."""
    return own.base + (_place(own, first, along) >> (own.dtype == "int4" or own.dtype == "uint4"))


@gluon.jit
def converted(own: Entries, first: gl.tensor, along: gl.tensor, loaded: gl.tensor) -> gl.tensor:
    """To float32."""
    if own.dtype == "float8_e8m0fnu":
        # Its least value is subnormal, and its greatest is NaN.
        bits = loaded.to(gl.int32) << 23 | gl.where((loaded == 0) | (loaded == 255), 1 << 22, 0)
        loaded = bits.to(gl.float32, bitcast=True)
    elif own.dtype is not None:
        loaded = loaded.to(gl.int32) >> 4 * (_place(own, first, along) & 1) & 15
        if own.dtype == "int4":
            loaded = (loaded ^ 8) - 8
    return loaded.to(gl.float32)
