"""Arrays of shape [*batch, length, heads, size], read and written through pointers, and their products.

A head that is wider than a tile comes in parts. Products over the head loop over the parts, and each part of a result
has a block of its own, so registers and shared memory do not grow with the head.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jax_hopper.kernels.attention.positions import look_up, per_head
from jax_hopper.kernels.strided import BatchMap, Strided, batch_map, divide, own_batch

_WIDEST_ROW_BYTES = 512


class Operand(NamedTuple):
    base: Any
    batch: BatchMap
    length: int
    heads: int
    head_repeats: int
    lengths: Strided | None  # Rows past these read as zeros.
    size: tl.constexpr
    width: tl.constexpr  # Of its tiles.


class Tile(NamedTuple):
    """One part of some rows of one head, and where to find the other parts."""

    part: tl.tensor
    rows: tl.tensor
    exist: tl.tensor


def width(array: Any) -> int:
    return min(max(16, int(triton.next_power_of_2(array.shape[-1]))), _WIDEST_ROW_BYTES // array.dtype.itemsize)


def parts(array: Any) -> int:
    return int(triton.cdiv(array.shape[-1], width(array)))


def describe(array: jax.Array, batch: tuple[int, ...], heads: int, lengths: jax.Array | None) -> Operand:
    """An operand that serves `batch` and `heads`, of which the array may have fewer."""
    length, own_heads, size = array.shape[-3:]
    limits = None if lengths is None else per_head(jnp.minimum(lengths, length), batch)
    sizes = tl.constexpr(size), tl.constexpr(width(array))
    return Operand(array, batch_map(array.shape[:-3], batch), length, own_heads, heads // own_heads, limits, *sizes)


@triton.jit
def at(operand: Operand, batch: tl.tensor, head: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where one head of one sequence starts, and its length."""
    first = own_batch(operand.batch, batch).to(tl.int64) * operand.length * operand.heads
    length = operand.length
    if operand.lengths is not None:
        length = look_up(operand.lengths, batch)
    return operand.base + (first + divide(head, operand.head_repeats)[0]) * operand.size, length


@triton.jit
def _load_part(operand: Operand, rows: tl.tensor, exist: tl.tensor, part: tl.tensor) -> tl.tensor:
    columns = tl.arange(0, operand.width)[None, :]
    if operand.size > operand.width:
        columns += part * operand.width
    if operand.size != operand.width:
        exist &= columns < operand.size
    return tl.load(rows + columns, exist, 0.0)


@triton.jit
def load(operand: Operand, head: tl.tuple, row: tl.tensor, part: tl.tensor, ROWS: tl.constexpr) -> Tile:
    base, length = head
    numbers = row + tl.arange(0, ROWS)[:, None]
    rows, exist = base + numbers.to(tl.int64) * operand.heads * operand.size, numbers < length
    return Tile(_load_part(operand, rows, exist, part), rows, exist)


@triton.jit
def product(like: Operand, left: Tile, right: Tile, PRECISION: tl.constexpr) -> tl.tensor:
    """`left @ right.T` over the whole head."""
    if like.size <= like.width:
        sums = tl.dot(left.part, tl.trans(right.part), input_precision=PRECISION)
    else:
        sums = tl.zeros([left.part.shape[0], right.part.shape[0]], tl.float32)
        for part in tl.range((like.size + like.width - 1) // like.width, num_stages=1):
            own = _load_part(like, left.rows, left.exist, part)
            other = _load_part(like, right.rows, right.exist, part)
            sums = tl.dot(own, tl.trans(other), sums, input_precision=PRECISION)
    return sums


@triton.jit
def store(base: tl.tensor, sizes: tl.tuple, place: tl.tuple, sums: tl.tensor, SIZE: tl.constexpr) -> None:
    length, heads = sizes
    batch, row, head, part = place
    rows = row + tl.arange(0, sums.shape[0])[:, None]
    columns = part * sums.shape[1] + tl.arange(0, sums.shape[1])[None, :]
    pointers = base + ((batch.to(tl.int64) * length + rows) * heads + head) * SIZE + columns
    tl.store(pointers, sums.to(base.dtype.element_ty), (rows < length) & (columns < SIZE))
