"""How a producer makes the rows of a tile that are padding read as zeros.

TMA clips only at the end of an array. So a tile of nothing but padding is loaded from there, and one that has some is
held back from the consumers until the producer has zeroed those rows in shared memory.
"""

import jax
import jax.numpy as jnp
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jax_hopper.kernels.sm90 import ptx, tiles
from jax_hopper.kernels.sm90.aggregate import aggregate
from jax_hopper.kernels.sm90.pipeline import Pipeline

_LANES = gl.constexpr(32)
# Bit `n` of a lane's word is set if row `32 * n + lane` is padding, and bit `_LIVE + n` if it is live.
_LIVE = gl.constexpr(8)


def row_bits(live: jax.Array | None, length: int, batch: tuple[int, ...], rows: int) -> jax.Array | None:
    """For each sequence and tile of `rows`, a word for each lane. The warp has no registers for strides."""
    if live is None:
        return None
    bits = jnp.broadcast_to(jnp.where(live, jnp.int32(1 << _LIVE.value), jnp.int32(1)), (*batch, length))
    padded = jnp.pad(bits.reshape(-1, length), [(0, 0), (0, -length % rows)])
    bits = padded.reshape(-1, rows // _LANES.value, _LANES.value)
    return (bits << jnp.arange(bits.shape[1], dtype=jnp.int32)[:, None]).sum(1, dtype=jnp.int32)


@aggregate
class PaddedRows:
    """Those of one tile."""

    first: gl.tensor  # Where to load from, as `Head.load` takes it.
    word: gl.tensor  # This lane's.
    may_be_padded: gl.constexpr

    @gluon.jit
    def at(
        words: gl.tensor,
        batch: gl.tensor,
        first: gl.tensor,
        length: gl.tensor,
        is_partial: gl.tensor,
        ROWS: gl.constexpr,
    ) -> "PaddedRows":
        """Only a partial block can hold padding. Call it before acquiring a stage, so that the two waits overlap."""
        word = gl.to_tensor(1 << _LIVE)
        if words is not None:
            if is_partial:
                tile = batch.to(gl.uint32) * ((length.to(gl.uint32) + ROWS - 1) // ROWS) + first.to(gl.uint32) // ROWS
                word = gl.load(words + tile.to(gl.int64) * _LANES + ptx.lane())
            has_live = ptx.any_in_warp(word >> _LIVE != 0)
            first, word = gl.where(has_live, first, length), gl.where(has_live, word & (1 << _LIVE) - 1, 0)
        return PaddedRows(first, word, words is not None)

    @gluon.jit
    def are_mixed(self) -> gl.tensor:
        if self.may_be_padded:
            return ptx.any_in_warp(self.word != 0)
        else:
            return gl.to_tensor(False)

    @gluon.jit
    def fill(self, pipeline: Pipeline, index: gl.tensor, BUFFERS: gl.constexpr) -> None:
        """Follows the loads of a stage that is held if `are_mixed`. Its first `BUFFERS` have these rows."""
        if self.may_be_padded:
            if self.are_mixed():
                pipeline.producer_wait_for_held()
                for buffer in gl.static_range(BUFFERS):
                    parts = tiles.parts(pipeline.tile(index, buffer))
                    for part in gl.static_range(len(parts)):
                        address = pipeline.for_assembly(parts[part])
                        gl.inline_asm(_fill_code(parts[part].type), "r,r", [address, self.word])
                pipeline.producer_commit(index)


@gluon.jit
def outside(tile: gl.shared_memory_descriptor, start: gl.tensor, stop: gl.tensor) -> None:
    """For a warp that has waited for the tile. It zeroes the rows before `start`, and those from `stop` on."""
    word = 0
    for group in gl.static_range(tile.shape[0] // _LANES):
        row = _LANES * group + ptx.lane()
        word |= ((row < start) | (row >= stop)).to(gl.int32) << group
    gl.inline_asm(_fill_code(tile.type), "r,r", [tile, word])


@gluon.constexpr_function
def _fill_code(tile: gl.shared_memory_descriptor_type) -> str:
    """A tile is boxes whose swizzle only reorders the 16-byte chunks within each row.

    Each lane starts at another chunk, so that the warp's stores fall in different banks.
    """
    (rows, columns), chunks = tile.shape, tile.layout.swizzle_byte_width // 16
    width = 128 * chunks // tile.element_ty.primitive_bitwidth
    stores = "".join(
        f" and.b32 bit, $1, {1 << group}; setp.ne.u32 chosen, bit, 0;"
        f" @chosen st.shared.v4.b32 [place+{16 * chunks * (box * rows + 32 * group)}], {{0, 0, 0, 0}};"
        for group in range(rows // 32)
        for box in range(columns // width)
    )
    return (
        "{ .reg .b32 lane, chunk, place, bit; .reg .pred chosen; mov.b32 lane, %laneid; mov.b32 chunk, 0;"
        f' again: .pragma "nounroll"; add.u32 place, lane, chunk; and.b32 place, place, {chunks - 1};'
        f" mad.lo.u32 place, lane, {chunks}, place; mad.lo.u32 place, place, 16, $0;{stores}"
        f" add.u32 chunk, chunk, 1; setp.lt.u32 chosen, chunk, {chunks}; @chosen bra.uni again;"
        " fence.proxy.async.shared::cta; }"
    )
