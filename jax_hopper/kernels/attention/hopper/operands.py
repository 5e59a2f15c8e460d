"""Arrays of shape [*batch, length, heads, size], as the host describes them and as a kernel addresses them."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from jax_hopper.kernels.hopper import fragments
from jax_hopper.kernels.hopper.schedule import divide
from jax_hopper.toolchain.launch import TensorDescriptor

_ELEMENTS = {"bfloat16": gl.bfloat16, "float16": gl.float16}


def describe(array: jax.Array, batch: tuple[int, ...], heads: int, rows: int, columns: int = 0) -> tuple[Any, ...]:
    """The arguments of an `Operand` that serves `batch` and `heads`, of which the array may have fewer.

    The descriptor has an axis for each of batch, head and position, so a tile that overhangs reads zeros and never
    its neighbour.
    """
    own_axes = [axis for axis, size in enumerate(array.shape[:-3]) if size != 1]
    start, stop = (own_axes[0], own_axes[-1] + 1) if own_axes else (0, 0)
    # One division and one remainder find the batch index, unless a shared axis lies between two others.
    array = jnp.broadcast_to(array, (*array.shape[:start], *batch[start:stop], *array.shape[stop:]))
    length, own_heads, size = array.shape[-3:]
    shape = (math.prod(array.shape[:-3]), own_heads, length, size)
    strides = (length * own_heads * size, size, own_heads * size, 1)
    block = (1, 1, rows, columns or size)
    layout = gl.NVMMASharedLayout.get_default_for(block, _ELEMENTS[array.dtype.name])
    return TensorDescriptor(array, shape, strides, block, layout), math.prod(batch[stop:]), heads // own_heads


@gluon.aggregate
class Head:
    """One head of one sequence."""

    descriptor: tma.tensor_descriptor
    batch: gl.tensor
    head: gl.tensor

    @gluon.jit
    def load(self, row: gl.tensor, barrier: gl.shared_memory_descriptor, tile: gl.shared_memory_descriptor) -> None:
        tma.async_load(self.descriptor, [self.batch, self.head, row, 0], barrier, tile)


@gluon.aggregate
class Operand:
    descriptor: tma.tensor_descriptor
    batch_repeats: gl.tensor
    head_repeats: gl.tensor

    @gluon.jit
    def at(self, batch: gl.tensor, head: gl.tensor) -> Head:
        own_batch = divide(divide(batch, self.batch_repeats)[0], self.descriptor.shape[0])[1]
        return Head(self.descriptor, own_batch, divide(head, self.head_repeats)[0])


@gluon.aggregate
class Dense:
    """An array that is reached through pointers, with 64-bit offsets."""

    base: gl.tensor
    length: gl.tensor
    heads: gl.tensor
    size: gl.constexpr

    @gluon.jit
    def address(self, batch: gl.tensor, row: gl.tensor, head: gl.tensor) -> gl.tensor:
        return self.base + ((batch.to(gl.int64) * self.length + row) * self.heads + head) * self.size

    @gluon.jit
    def store(self, batch: gl.tensor, row: gl.tensor, head: gl.tensor, COLUMN: gl.constexpr, tile: gl.tensor) -> None:
        tile = fragments.for_wide_stores(tile.to(self.base.dtype.element_ty))
        rows = row + gl.arange(0, tile.shape[0], gl.SliceLayout(1, tile.type.layout))[:, None]
        columns = COLUMN + gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))[None, :]
        gl.store(self.address(batch, rows, head) + columns, tile, mask=rows < self.length)
