"""The epilogue that applies an activation's derivative.

It reads two tiles and writes three, which would stall the tensor cores if it were done at once. So the sums wait in
shared memory, and a consumer takes them in pieces between the steps of its next tile.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from triton import cdiv
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jax_hopper.kernels.matmul import epilogue
from jax_hopper.kernels.matmul.sm90 import indexed
from jax_hopper.kernels.matmul.sm90.descriptors import row_stop
from jax_hopper.kernels.matmul.sm90.stages import OutputTile
from jax_hopper.kernels.sm90 import fragments, ptx
from jax_hopper.kernels.sm90.aggregate import aggregate
from jax_hopper.spec.matmul.params import MatmulSpec

_PIECE = gl.constexpr(1024)  # Numbers: 16 bytes for each thread.
_SWIZZLE = gl.constexpr(gl.SwizzledSharedLayout(8, 1, 8, [1, 0]))


class PullbackParams(NamedTuple):
    sums: tuple[jax.Array, ...]
    weights: jax.Array
    rows: int


def arguments(spec: MatmulSpec, block_n: int) -> tuple[PullbackParams, dict[str, jax.ShapeDtypeStruct]]:
    """With the outputs. Each half of a tile gives its own share of the gradient of `weights`."""
    assert spec.pullback is not None
    (sums, weights, is_packed), (rows, columns) = spec.pullback, spec.shape[-2:]
    outputs = {"hidden": jax.ShapeDtypeStruct((rows, columns), spec.dtype)}
    outputs |= dict.fromkeys(spec.pullback.grad_names, outputs["hidden"].update(shape=(rows, columns << is_packed)))
    outputs["partials"] = jax.ShapeDtypeStruct((2 * cdiv(columns, block_n), rows), jnp.float32)
    return PullbackParams(sums, weights, rows), outputs


@aggregate
class PullbackStores:
    """A piece is some rows of half a tile. Its places are loaded two turns ahead of it, and its inputs one turn."""

    params: gl.tuple
    order: gl.tuple
    epilogue_params: gl.tuple
    hidden: gl.tensor
    grads: gl.tuple
    partials: gl.tensor
    staging: gl.shared_memory_descriptor  # For the pieces of one half.
    columns: gl.constexpr

    @gluon.jit
    def allocate_staging(DTYPE: gl.constexpr, COLUMNS: gl.constexpr) -> gl.shared_memory_descriptor:
        ROWS: gl.constexpr = _PIECE // COLUMNS
        return gl.allocate_shared_memory(DTYPE, [fragments.ROWS // ROWS, ROWS, COLUMNS], _SWIZZLE)

    @gluon.jit
    def stage(self, half: gl.tensor) -> None:
        self.staging.reinterpret(half.dtype, half.shape, _SWIZZLE).store(half)

    @gluon.jit
    def nothing_loaded(self) -> gl.tuple:
        like = self._like()
        places = gl.full([like.shape[0]], -1, gl.int32, gl.SliceLayout(1, like.type.layout))
        return places, places.to(gl.float32), [_words(like) for _ in self.params.sums]

    @gluon.jit
    def take_turn(self, out: OutputTile, piece: gl.tensor, loaded: gl.tuple) -> gl.tuple:
        """Writes that piece, unless it is negative, and loads for the next two."""
        places, weights, inputs = loaded
        if piece >= 0:
            self._write(out, piece, weights, inputs)
        offsets, inside = indexed.offsets(self.order, places, self._column(out, piece + 1), self._like())
        # As words, since a loop would carry each 16-bit number in a register of its own.
        inputs = [_words(gl.load(x + offsets, inside, 0.0)) for x in self.params.sums]
        weights, rows = gl.load(self.params.weights + places, places >= 0), self._rows(out, piece + 2)
        return gl.load(self.order.indices + rows, rows >= 0, -1), weights, inputs

    @gluon.jit
    def _like(self) -> gl.tensor:
        LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [256 // self.columns, self.columns // 8], [4, 1], [1, 0])
        return gl.zeros([_PIECE // self.columns, self.columns], self.staging.dtype, LAYOUT)

    @gluon.jit
    def _rows(self, out: OutputTile, piece: gl.tensor) -> gl.tensor:
        """Those that do not exist are -1."""
        PIECES: gl.constexpr = self.staging.shape[0]
        ROWS: gl.constexpr = self.staging.shape[1]
        rows = out.row + (piece & PIECES - 1) * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, self._like().type.layout))
        return gl.where((rows < row_stop(out.origin)) & (out.steps > 0) & (piece < 2 * PIECES), rows, -1)

    @gluon.jit
    def _column(self, out: OutputTile, piece: gl.tensor) -> gl.tensor:
        return out.column + gl.where(piece < self.staging.shape[0], 0, self.columns)

    @gluon.jit
    def _write(self, out: OutputTile, piece: gl.tensor, weights: gl.tensor, inputs: gl.tuple) -> None:
        rows, column, like = self._rows(out, piece), self._column(out, piece), self._like()
        grad = self.staging.index(piece & self.staging.shape[0] - 1).load(like.type.layout).to(gl.float32)
        hidden, slopes = epilogue.with_slopes(self.epilogue_params, [_widened(x, like) for x in inputs])
        grads = [grad * weights[:, None] * slope for slope in slopes]
        offsets, inside = indexed.offsets(self.order, rows, column, like)
        gl.store(self.hidden + offsets, hidden * weights[:, None], inside)
        for at in gl.static_range(len(grads)):
            if len(self.grads) == len(grads):
                gl.store(self.grads[at] + offsets, grads[at], inside)
            else:
                gl.store(self.grads[0] + indexed.offsets(self.order, rows, column, like, 2, at)[0], grads[at], inside)
        partials = self.partials + (column // self.columns).to(gl.int64) * self.params.rows
        gl.store(partials + rows, gl.sum(hidden * grad, 1), rows >= 0)


@gluon.jit
def _words(piece: gl.tensor) -> gl.tensor:
    pairs = piece.reshape([piece.shape[0], piece.shape[1] // 2, 2]).split()
    return gl.inline_asm_elementwise("mov.b32 $0, {$1, $2};", "=r,h,h", pairs, gl.int32, is_pure=True, pack=1)


@gluon.jit
def _widened(words: gl.tensor, like: gl.tensor) -> gl.tensor:
    piece = gl.join(*ptx.widen_pair(words, like.dtype)).reshape(like.shape)
    return gl.convert_layout(piece, like.type.layout, assert_trivial=True)
