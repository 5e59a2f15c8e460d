"""Which tile a persistent CTA computes next."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jax_hopper.kernels.common.strided import divide
from jax_hopper.kernels.sm90 import atomics
from jax_hopper.kernels.sm90.aggregate import aggregate


@aggregate
class TileScheduler:
    """Hands out `tiles_per_head` tiles for each of `heads` batch-head indices, to whichever CTA is free.

    Heads go in L2 swizzle groups, whose operands fit in L2 together. A group's tiles go in order of rank, which is LPT
    order if a kernel gives its longest tiles the lowest ranks. The last group may be larger, to even out the end.
    """

    counter: gl.tensor  # Points to a zero.
    heads: gl.tensor
    tiles_per_head: gl.tensor
    swizzle: gl.tensor
    last_swizzle: gl.tensor

    @gluon.jit
    def for_heads_in_use(
        counter: gl.tensor, _: gl.tensor, tiles_per_head: gl.tensor, swizzle: gl.tensor, last_swizzle: gl.tensor
    ) -> "TileScheduler":
        """Their number follows the counter. A CTA may get no tile at all."""
        heads = gl.load(counter + 1)
        return TileScheduler(counter, heads, tiles_per_head, swizzle, gl.minimum(last_swizzle, heads))

    @gluon.jit
    def first(self) -> gl.tensor:
        return gl.program_id(0)

    @gluon.jit
    def next(self) -> gl.tensor:
        """In a single wave it leaves the counter alone."""
        tile_index = gl.num_programs(0)
        if self.is_valid(tile_index):
            tile_index += self.fetch()
        return tile_index

    @gluon.jit
    def fetch(self) -> gl.tensor:
        """In place of both, where CTAs wait for each other: one that has not started must hold no tile."""
        return atomics.fetch_add(self.counter)

    @gluon.jit
    def is_valid(self, tile_index: gl.tensor) -> gl.tensor:
        return tile_index < self.heads * self.tiles_per_head

    @gluon.jit
    def locate(self, tile_index: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
        """The batch-head index and the rank."""
        remaining = self.heads * self.tiles_per_head - 1 - tile_index
        later, size = self._group_at(divide(remaining, self.tiles_per_head)[0])
        ranks_after, offset = divide(remaining - later * self.tiles_per_head, size)
        return self.heads - 1 - (later + offset), self.tiles_per_head - 1 - ranks_after

    @gluon.jit
    def _group_at(self, from_end: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
        """How many heads come after a head's swizzle group, and how many are in it.

        Counting from the end puts the incomplete group first, where its long tiles cannot straggle.
        """
        later, size = gl.to_tensor(0), self.last_swizzle
        if from_end >= self.last_swizzle:
            later = from_end - divide(from_end - self.last_swizzle, self.swizzle)[1]
            size = gl.minimum(self.swizzle, self.heads - later)
        return later, size
