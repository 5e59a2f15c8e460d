"""Arrays of shape [*batch, length, heads, size], as the host describes them and as a kernel addresses them."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from triton import next_power_of_2
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from jax_hopper.kernels.attention.lookups import look_up
from jax_hopper.kernels.attention.sm90 import zero_fill
from jax_hopper.kernels.attention.sm90.config import BOX_COLUMNS
from jax_hopper.kernels.common.strided import BatchMap, Strided, batch_map, divide, own_batch, strided
from jax_hopper.kernels.sm90 import fragments, ptx
from jax_hopper.kernels.sm90.aggregate import aggregate
from jax_hopper.kernels.sm90.pipeline import Pipeline
from jax_hopper.kernels.sm90.tiles import READ_ONCE, Tile, allocate_tiles
from jax_hopper.toolchain.launch import TensorDescriptor

_ELEMENTS = {
    "bfloat16": gl.bfloat16,
    "float16": gl.float16,
    "float8_e4m3fn": gl.float8e4nv,
    "float8_e5m2": gl.float8e5,
    "int8": gl.int8,
}


class TmaPages(NamedTuple):
    table: Strided  # -1 puts a box before the array, where it reads zeros.
    size: gl.constexpr  # None if the table has only each sequence's first row, which the others follow.


class TmaOperand(NamedTuple):
    descriptor: TensorDescriptor
    batch: BatchMap
    group_size: int
    rows: gl.constexpr  # Of a tile.
    size: gl.constexpr
    padding: jax.Array | None  # From `zero_fill.row_bits`.
    pages: TmaPages | None
    is_read_once: gl.constexpr = gl.constexpr(False)


def descriptor(array: jax.Array | jax.ShapeDtypeStruct, rows: int, columns: int, group: int = 1) -> TensorDescriptor:
    """With an axis each for batch, head and position, a tile that overhangs reads zeros and never its neighbour.

    A `group` of heads is a further axis, so that a box has the rows of `pack_gqa`.
    """
    length, heads, size = array.shape[-3:]
    shape = [math.prod(array.shape[:-3]), heads // group, length, size]
    strides = [length * heads * size, group * size, heads * size, 1]
    block = [1, 1, rows, columns]
    if group > 1:
        members = min(packed_members(group), rows)
        shape[3:3], strides[3:3], block[2:3] = [group], [size], [rows // members, members]
    layout = gl.NVMMASharedLayout.get_default_for(block, _ELEMENTS[array.dtype.name])
    return TensorDescriptor(array, tuple(shape), tuple(strides), tuple(block), layout)


def packed_members(group: int) -> int:
    """A box's sides are powers of two."""
    return int(next_power_of_2(group))


@gluon.jit
def _members(source: tma.tensor_descriptor) -> gl.tensor:
    """`packed_members`, of a descriptor that has groups."""
    members = gl.to_tensor(source.block_shape[3])
    while members < source.shape[3]:
        members *= 2
    return members


@gluon.jit
def coordinates(source: tma.tensor_descriptor, row: gl.tensor) -> gl.tuple:
    """A row's position and, if the descriptor has groups, its member."""
    if len(source.block_shape) == 4:
        return (row,)
    else:
        return divide(row, _members(source))


def tma_operand(
    array: jax.Array,
    batch: tuple[int, ...],
    heads: int,
    tile: tuple[int, int],
    live: jax.Array | None = None,
    pages: TmaPages | None = None,
    group: int = 1,
    box: int = BOX_COLUMNS,
) -> TmaOperand:
    """An operand that serves `batch` and `heads`, of which the array may have fewer. Rows not `live` are padding.

    `group` is as in `descriptor`.
    """
    length, own_heads, size = array.shape[-3:]
    rows, columns = tile[0], min(tile[1], box)
    if pages is not None and pages.size.value is not None:
        rows = math.gcd(rows, pages.size.value)
    if pages is not None and live is not None:
        length = live.shape[-1]
    place = batch_map(array.shape[:-3], batch), heads * group // own_heads
    padding = zero_fill.row_bits(live, length, batch, tile[0])
    sizes = gl.constexpr(tile[0]), gl.constexpr(size)
    return TmaOperand(descriptor(array, rows, columns, group), *place, *sizes, padding, pages)


def tma_pages(table: jax.Array, page_size: int, batch: tuple[int, ...], rows: int) -> TmaPages:
    """From a live table. A tile of so many `rows` may overhang it, and one of nothing but padding lies just past it."""
    table = jnp.pad(table, [(0, 0)] * len(batch) + [(0, rows // page_size + 1)], constant_values=-1)
    return TmaPages(strided(table[..., None, None, :], batch), gl.constexpr(page_size))


def first_rows(rows: jax.Array, batch: tuple[int, ...]) -> TmaPages:
    """From the `ragged_rows` of a call."""
    return TmaPages(strided(rows[..., None, None, :1], batch), gl.constexpr(None))


@aggregate
class Head:
    """One head of one sequence."""

    operand: gl.tuple
    batch: gl.tensor
    own_batch: gl.tensor
    own_head: gl.tensor

    @gluon.jit
    def of(operand: TmaOperand, batch: gl.tensor, head: gl.tensor) -> "Head":
        return Head(operand, batch, own_batch(operand.batch, batch), divide(head, operand.group_size)[0])

    @gluon.jit
    def locate(self, row: gl.tensor) -> gl.tensor:
        """Where a tile starts. One in pages is several runs of rows, and lane `n` gets the first slot of run `n`.

        Call it before acquiring a stage, so that the two waits overlap.
        """
        if self.operand.pages is None or self.operand.pages.size is None:
            return row
        else:
            RUN: gl.constexpr = self.operand.descriptor.block_shape[2]
            SIZE: gl.constexpr = self.operand.pages.size
            gl.static_assert(self.operand.rows <= 32 * RUN)
            first = row + gl.minimum(ptx.lane() * RUN, self.operand.rows - RUN)
            entry, within = divide(first, gl.to_tensor(SIZE))
            return look_up(self.operand.pages.table, self.batch, 0, entry) * SIZE + within

    @gluon.jit
    def load(
        self, row: gl.tensor, barrier: gl.shared_memory_descriptor, tile: "Tile", COLUMN: gl.constexpr = 0
    ) -> None:
        """For an operand in pages, `row` comes from `locate`."""
        source = self.operand.descriptor
        if self.operand.pages is None:
            _load(self.operand, (self.own_batch, self.own_head) + coordinates(source, row), barrier, tile, COLUMN)
        elif self.operand.pages.size is None:
            own = coordinates(source, row)
            position = look_up(self.operand.pages.table, self.batch) + own[0]
            _load(self.operand, (self.own_batch, self.own_head, position) + own[1:], barrier, tile, COLUMN)
        else:
            RUN: gl.constexpr = source.block_shape[2]
            # All shuffles go first, so that their latencies overlap.
            slots: gl.tuple = ()
            for run in gl.static_range(self.operand.rows // RUN):
                slots += (ptx.from_lane(row, run),)
            for run in gl.static_range(len(slots)):
                place = (self.own_batch, self.own_head, slots[run])
                _load(self.operand, place, barrier, tile.slice(run * RUN, RUN, 0), COLUMN)


@gluon.jit
def _load(
    operand: TmaOperand, place: gl.tuple, barrier: gl.shared_memory_descriptor, tile: "Tile", FIRST: gl.constexpr
) -> None:
    """Boxes wholly past the head are left as they are. They reach only columns of results that are never stored."""
    BOX: gl.constexpr = operand.descriptor.block_shape[-1]
    POLICY: gl.constexpr = READ_ONCE if operand.is_read_once else None
    for column in gl.static_range(FIRST, min(operand.size, FIRST + tile.shape[1]), BOX):
        box = tile.slice(column - FIRST, BOX, 1)
        tma.async_load(operand.descriptor, place + (column,), barrier, box, cache_policy=POLICY)


@gluon.jit
def tile_bytes(operand: TmaOperand) -> gl.constexpr:
    BOX: gl.constexpr = operand.descriptor.block_shape[-1]
    return operand.descriptor.dtype.primitive_bitwidth // 8 * operand.rows * BOX * ((operand.size + BOX - 1) // BOX)


@gluon.jit
def pipeline_of(
    operands: gl.tuple, STAGES: gl.constexpr, WIDTH: gl.constexpr, CONSUMER_WARPS: gl.constexpr
) -> Pipeline:
    """Each stage has a tile of each of the operands, which have one shape."""
    buffers = [
        allocate_tiles(x.descriptor.dtype, STAGES, x.rows, WIDTH, x.descriptor.block_shape[-1]) for x in operands
    ]
    return Pipeline.over(buffers, CONSUMER_WARPS)


@gluon.jit
def fill_stage(
    pipeline: Pipeline,
    index: gl.tensor,
    operands: gl.tuple,
    place: gl.tuple,
    VECTOR_BYTES: gl.constexpr = 0,
    is_held: gl.tensor = False,
) -> gl.shared_memory_descriptor:
    """Of a `pipeline_of` the operands, from a batch, a head and a row. Returns its barrier."""
    barrier = pipeline.producer_expect_tx(index, len(operands) * tile_bytes(operands[0]) + VECTOR_BYTES, is_held)
    for buffer in gl.static_range(len(operands)):
        Head.of(operands[buffer], place[0], place[1]).load(place[2], barrier, pipeline.tile(index, buffer))
    return barrier


@aggregate
class Dense:
    """An array that is read or written through pointers, with 64-bit offsets."""

    base: gl.tensor
    length: gl.tensor
    heads: gl.tensor
    size: gl.constexpr

    @gluon.jit
    def _places(
        self, batch: gl.tensor, row: gl.tensor, head: gl.tensor, COLUMN: gl.constexpr, like: gl.tensor
    ) -> gl.tuple:
        """A tile's pointers, and which of them lie inside the array."""
        rows = row + gl.arange(0, like.shape[0], gl.SliceLayout(1, like.type.layout))[:, None]
        columns = COLUMN + gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))[None, :]
        inside = rows < self.length
        if COLUMN + like.shape[1] > self.size:
            inside &= columns < self.size
        first = self.base + ((batch.to(gl.int64) * self.length + rows) * self.heads + head) * self.size
        return first + columns, inside

    @gluon.jit
    def load(
        self, batch: gl.tensor, row: gl.tensor, head: gl.tensor, COLUMN: gl.constexpr, like: gl.tensor
    ) -> gl.tensor:
        return gl.load(*self._places(batch, row, head, COLUMN, like), 0.0)

    @gluon.jit
    def store(self, batch: gl.tensor, row: gl.tensor, head: gl.tensor, COLUMN: gl.constexpr, tile: gl.tensor) -> None:
        tile = fragments.for_wide_stores(tile.to(self.base.dtype.element_ty))
        pointers, inside = self._places(batch, row, head, COLUMN, tile)
        gl.store(pointers, tile, inside)
