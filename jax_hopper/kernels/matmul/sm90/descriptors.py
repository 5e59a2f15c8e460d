"""Stacks of matrices, as the host describes them to TMA and as the kernel addresses their boxes."""

import math
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from jax_hopper.kernels.common.strided import BatchMap, batch_map, own_batch
from jax_hopper.toolchain.launch import TensorDescriptor

# A full box has so many rows, each of the 128 bytes that a swizzle spans.
BOX_ROWS = gl.constexpr(64)
BOX_ROW_BYTES = gl.constexpr(128)
# How many boxes of results a warpgroup can hold in shared memory, on their way out.
STAGED_BOXES = gl.constexpr(2)
_FAR = gl.constexpr(2**30)
MOST_ROWS = _FAR.value - 1


class Stack(NamedTuple):
    """What it takes to find a matrix in the descriptor of an array of [*batch, groups, rows, columns]."""

    batch: BatchMap
    groups: int
    rows: int


def stack(array: Any, batch: tuple[int, ...]) -> Stack:
    return Stack(batch_map(array.shape[:-3], batch), *array.shape[-3:-1])


def descriptor(
    array: Any, ragged: bool = False, box_rows: int = BOX_ROWS.value, box_row_bytes: int = BOX_ROW_BYTES.value
) -> TensorDescriptor:
    """If `ragged`, each copy says at which row to stop: past it, loads give zeros and stores do nothing.

    TMA clips only at the end of an axis. So the rows get a far end, which a box is placed just short of; a second axis
    moves that end to the wanted row; and a third undoes the distance, by a stride that wraps the 64-bit address.
    """
    *leading, rows, columns = array.shape
    shape: tuple[int, ...] = (math.prod(leading), rows, columns)
    strides: tuple[int, ...] = (rows * columns, columns, 1)
    if ragged:
        far = _FAR.value
        shape, strides = (far + 1, shape[0] * rows + 1, far, columns), (2**64 // far - columns, columns, columns, 1)
    box = (1,) * (len(shape) - 2) + (box_rows, box_row_bytes // array.dtype.itemsize)
    layout = gl.NVMMASharedLayout(box_row_bytes, 8 * array.dtype.itemsize, len(shape))
    return TensorDescriptor(array, shape, strides, box, layout)


@gluon.jit
def origin(
    source: tma.tensor_descriptor, stack: Stack, batch: gl.tensor, group: gl.tensor, stop: gl.tensor
) -> gl.tuple:
    """Of one matrix, for `coordinates`. Only a ragged descriptor heeds `stop`."""
    matrix = own_batch(stack.batch, batch) * stack.groups + group
    if len(source.block_shape) == 4:
        place = (matrix * stack.rows + stop, _FAR - stop)
    else:
        place = (matrix, matrix * 0)
    return place


@gluon.jit
def coordinates(source: tma.tensor_descriptor, origin: gl.tuple, row: gl.tensor, column: gl.tensor) -> gl.tuple:
    if len(source.block_shape) == 4:
        return _FAR, origin[0], origin[1] + row, column
    else:
        return origin[0], row, column


@gluon.jit
def without_descriptor(stop: gl.tensor) -> gl.tuple:
    """An origin that serves `row_stop` alone."""
    return stop, _FAR - stop


@gluon.jit
def row_stop(origin: gl.tuple) -> gl.tensor:
    """Of ragged rows."""
    return _FAR - origin[1]
