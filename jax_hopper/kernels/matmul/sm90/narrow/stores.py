"""A consumer's epilogue, and its stores."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jax_hopper.kernels.matmul import epilogue
from jax_hopper.kernels.matmul.sm90.narrow import weights
from jax_hopper.kernels.matmul.tile_scheduler import WorkTile
from jax_hopper.kernels.sm90 import fragments
from jax_hopper.kernels.sm90.aggregate import aggregate

# Results pass through shared memory, so many rows at a time, to be stored in whole rows.
STAGED_ROWS = gl.constexpr(32)


@aggregate
class Stores:
    results: gl.tuple  # And any pre-activation.
    epilogue_params: gl.tuple
    schedule: gl.tuple
    chunks: gl.tensor  # Of eight columns, in a row of the results.
    bits: gl.constexpr
    transposed: gl.constexpr

    @gluon.jit
    def write(self, tile: WorkTile, first: gl.tensor, columns: gl.tensor, ROW: gl.constexpr, sums: gl.tensor) -> None:
        """`first` is the consumer's first column, and the sums are those of the tile's rows from `ROW` on."""
        if sums.shape[1] > STAGED_ROWS:
            upper, lower = fragments.halves(sums)
            self.write(tile, first, columns, ROW, upper)
            if tile.row + ROW + upper.shape[1] < tile.row_stop:
                self.write(tile, first, columns, ROW + upper.shape[1], lower)
        else:
            rows = tile.row + ROW + gl.arange(0, sums.shape[1], gl.SliceLayout(0, sums.type.layout))[None, :]
            operands = epilogue.load_operands(
                self.epilogue_params, tile.batch, rows, fragments.along_rows(columns, sums)
            )
            preactivation = epilogue.scale_and_add(self.epilogue_params, sums, operands)
            tiles = (epilogue.activate(self.epilogue_params, (preactivation,)), preactivation)
            for index in gl.static_range(len(self.results)):
                self._store(self.results[index], tile, tile.row + ROW, first, tiles[index])

    @gluon.jit
    def _store(self, target: gl.tensor, tile: WorkTile, row: gl.tensor, first: gl.tensor, sums: gl.tensor) -> None:
        RUN: gl.constexpr = min(sums.shape[1] // 2, 128 // target.dtype.element_ty.primitive_bitwidth)
        LAYOUT: gl.constexpr = gl.BlockedLayout([1, RUN], [RUN // 2, 64 // RUN], [4, 1], [1, 0])
        values = weights.in_order(sums.to(target.dtype.element_ty), self.bits, self.transposed)
        rows = row + gl.arange(0, values.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
        columns = first // fragments.ROWS * fragments.ROWS + gl.arange(0, fragments.ROWS, gl.SliceLayout(0, LAYOUT))
        matrix, width = tile.batch.to(gl.int64) * self.schedule.splits + tile.split, 8 * self.chunks
        offsets = (matrix * self.schedule.rows + rows) * width + columns[None, :]
        gl.store(
            target + offsets, gl.convert_layout(values, LAYOUT), (rows < tile.row_stop) & (columns[None, :] < width)
        )
