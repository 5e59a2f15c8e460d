"""The ring through which the loading warp feeds the computing ones, and the note that tells them of each tile."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jax_hopper.kernels.hopper.aggregate import aggregate
from jax_hopper.kernels.hopper.ring import Ring, allocate_tiles
from jax_hopper.kernels.matmul.hopper.matrices import BOX_ROWS


@aggregate
class Place:
    """Of a tile in the result. No steps means no more tiles."""

    steps: gl.tensor
    batch: gl.tensor
    row: gl.tensor
    column: gl.tensor
    origin: gl.tuple


@aggregate
class Pipe:
    """A slot holds one step: a tile of the right operand, then a box of the left one for each warpgroup."""

    ring: Ring
    left_transposed: gl.constexpr
    right_transposed: gl.constexpr

    @gluon.jit
    def allocate(DTYPES: gl.constexpr, TRANSPOSED: gl.constexpr, DEPTH: gl.constexpr, TILES: gl.constexpr) -> "Pipe":
        if TRANSPOSED[1]:
            buffers: gl.tuple = (allocate_tiles(DTYPES[1], TILES.stages, TILES.columns, DEPTH),)
        else:
            buffers = (allocate_tiles(DTYPES[1], TILES.stages, DEPTH, TILES.columns),)
        for _ in gl.static_range(TILES.groups):
            buffers += (allocate_tiles(DTYPES[0], TILES.stages, BOX_ROWS, DEPTH),)
        return Pipe(Ring.over(buffers, 4 * TILES.groups, BLOCKS=TILES.cluster), TRANSPOSED[0], TRANSPOSED[1])

    @gluon.jit
    def announce(self, step: gl.tensor, place: Place) -> None:
        """On the tile's first step."""
        self.ring.claim(step, (place.steps, place.batch, place.row, place.column) + place.origin)

    @gluon.jit
    def await_tile(self, step: gl.tensor, GROUP: gl.constexpr) -> Place:
        ring = self.ring
        ring.wait(step)
        row, origin = ring.note(step, 2) + GROUP * BOX_ROWS, (ring.note(step, 4), ring.note(step, 5))
        return Place(ring.note(step, 0), ring.note(step, 1), row, ring.note(step, 3), origin)

    @gluon.jit
    def left(self, step: gl.tensor, GROUP: gl.constexpr) -> gl.shared_memory_descriptor:
        tile = self.ring.tile(step, 1 + GROUP)
        return tile.permute((1, 0)) if self.left_transposed else tile

    @gluon.jit
    def right(self, step: gl.tensor, COLUMN: gl.constexpr, COLUMNS: gl.constexpr) -> gl.shared_memory_descriptor:
        tile = self.ring.tile(step).slice(COLUMN, COLUMNS, 0 if self.right_transposed else 1)
        return tile.permute((1, 0)) if self.right_transposed else tile
