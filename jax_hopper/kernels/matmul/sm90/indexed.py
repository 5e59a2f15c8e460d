"""Rows of a ragged product that are read or written by index, which TMA cannot do.

A warpgroup of producers gathers them with `cp.async`. Eight threads take a row of a box, and each takes four rows.
"""

from typing import NamedTuple

import jax
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jax_hopper.kernels.matmul.sm90.descriptors import BOX_ROW_BYTES, BOX_ROWS, row_stop
from jax_hopper.kernels.matmul.sm90.stages import OutputTile
from jax_hopper.kernels.sm90 import fragments, ptx

WARPS = gl.constexpr(4)
_CHUNK = gl.constexpr(8)  # Numbers of 16 bits in a copy or a store.
_ROWS_AT_ONCE = gl.constexpr(16)


class Rows(NamedTuple):
    indices: jax.Array
    chunks: int  # In a row. That shows the compiler how wide its stores may be.


class Gather(NamedTuple):
    source: jax.Array
    rows: Rows


def rows_of(indices: jax.Array, width: int) -> Rows:
    return Rows(indices, width // _CHUNK.value)


@gluon.jit
def _threads() -> gl.tensor:
    return gl.arange(0, 32 * WARPS, gl.BlockedLayout([1], [32], [WARPS], [0]))


@gluon.jit
def look_up(gather: Gather, first: gl.tensor, stop: gl.tensor) -> gl.tuple:
    """Each thread's rows of the box that begins at `first`. Those from `stop` on are -1, and read as zeros."""
    indices: gl.tuple = ()
    if gather is not None:
        for row in gl.static_range(0, BOX_ROWS, _ROWS_AT_ONCE):
            place = first + _threads() // 8
            indices += (gl.load(gather.rows.indices + place + row, place + row < stop, -1),)
    return indices


@gluon.jit
def load_box(
    gather: Gather,
    indices: gl.tuple,
    column: gl.tensor,
    BOX: gl.constexpr,
    tile: gl.shared_memory_descriptor,
    PLACE: gl.constexpr,
) -> None:
    """The box that lies `BOX` boxes right of `column`, into the tile's box of number `PLACE`."""
    thread = _threads()
    chunk, swizzled = column // _CHUNK + thread % 8, 16 * (thread ^ thread // 8 % 8)
    is_past = chunk + 8 * BOX >= gather.rows.chunks
    # Hoisted out of the loop over steps, the rows' pointers would spill.
    width = gather.rows.chunks + ptx.opaque_zero(column)
    for at in gl.static_range(len(indices)):
        row = indices[at].to(gl.uint32).to(gl.uint64) * width.to(gl.uint32)
        source = gather.source + (row + chunk.to(gl.uint32)).to(gl.int64) * _CHUNK
        gl.inline_asm(
            "{ .reg .b32 place; add.u32 place, $0, $1; cp.async.cg.shared.global [place+$2], [$3+$4], 16, $5; }",
            "r,r,n,l,n,b",
            [
                tile,
                swizzled,
                (PLACE * BOX_ROWS + at * _ROWS_AT_ONCE) * BOX_ROW_BYTES,
                source,
                BOX * BOX_ROW_BYTES,
                is_past | (indices[at] < 0),
            ],
        )


@gluon.jit
def places(order: Rows, out: OutputTile) -> gl.tensor:
    """Those of a consumer's rows in an array that is scattered. Past the end of their group they are -1."""
    rows = out.row + fragments.rows()
    return gl.load(order.indices + rows, rows < row_stop(out.origin), -1)


@gluon.jit
def offsets(
    order: Rows, rows: gl.tensor, column: gl.tensor, like: gl.tensor, PARTS: gl.constexpr = 1, PART: gl.constexpr = 0
) -> tuple[gl.tensor, gl.tensor]:
    """Of a tile that starts at a multiple of its width, and which of them exist. A row may have several parts."""
    rows, width = fragments.along_rows(rows, like), order.chunks * _CHUNK
    columns = column // like.shape[1] * like.shape[1] + gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))
    return (rows.to(gl.int64) * PARTS + PART) * width + columns[None, :], (rows >= 0) & (columns[None, :] < width)


@gluon.jit
def scatter(target: gl.tensor, order: Rows, rows: gl.tensor, column: gl.tensor, tile: gl.tensor) -> None:
    tile = fragments.for_wide_stores(tile.to(target.dtype.element_ty))
    at, inside = offsets(order, rows, column, tile)
    gl.store(target + at, tile, inside)
