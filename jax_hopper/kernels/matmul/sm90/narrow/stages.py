"""The pipeline from the producer to the consumers. The metadata of a tile's first step is its `WorkTile`."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jax_hopper.kernels.matmul.tile_scheduler import WorkTile
from jax_hopper.kernels.sm90.aggregate import aggregate
from jax_hopper.kernels.sm90.pipeline import Pipeline
from jax_hopper.kernels.sm90.tiles import allocate_tiles

PRODUCER_WARPS = gl.constexpr(4)


@aggregate
class Stages:
    """A stage holds the weights as bytes, the rows, and then any zero points and any scales.

    Those two have a word for each column and each run of K. They lie in the weights' own order.
    """

    pipeline: Pipeline
    format: gl.tuple
    transposed: gl.constexpr

    @gluon.jit
    def allocate(DTYPE: gl.constexpr, format: gl.tuple, TRANSPOSED: gl.constexpr, CONFIG: gl.constexpr) -> "Stages":
        ROWS: gl.constexpr = CONFIG.block_n if TRANSPOSED else CONFIG.block_k
        buffers: gl.tuple = (
            allocate_tiles(gl.uint8, CONFIG.stages, ROWS, CONFIG.block_n * CONFIG.block_k * format.bits // 8 // ROWS),
            allocate_tiles(DTYPE, CONFIG.stages, CONFIG.block_m, CONFIG.block_k),
        )
        SHAPE: gl.constexpr = [CONFIG.stages, CONFIG.block_k // CONFIG.run * CONFIG.block_n]
        for _ in gl.static_range(format.has_zero_points + format.has_scales):
            buffers += (gl.allocate_shared_memory(gl.int32, SHAPE, gl.SwizzledSharedLayout(1, 1, 1, [0])),)
        return Stages(Pipeline.over(buffers, 4 * CONFIG.consumers, PRODUCER_WARPS), format, TRANSPOSED)

    @gluon.jit
    def receive_tile(self, step: gl.tensor) -> WorkTile:
        self.pipeline.consumer_wait(step)
        return WorkTile(*[self.pipeline.metadata(step, word) for word in (0, 1, 2, 3, 4, 5, 6, 7)])

    @gluon.jit
    def places_of_entries(self, CONFIG: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
        """For each word, its column in the tile and where its run begins in the step."""
        RUNS: gl.constexpr = CONFIG.block_k // CONFIG.run
        word = gl.arange(0, RUNS * CONFIG.block_n, gl.BlockedLayout([1], [32], [PRODUCER_WARPS], [0]))
        if self.transposed:
            return word // RUNS, word % RUNS * CONFIG.run
        else:
            return word % CONFIG.block_n, word // CONFIG.block_n * CONFIG.run

    @gluon.jit
    def entries(self, step: gl.tensor, columns: gl.tensor, RUN: gl.constexpr, CONFIG: gl.constexpr) -> gl.tuple:
        """The words of a thread's two columns for one run, from each array that is staged."""
        ACROSS: gl.constexpr = CONFIG.block_k // CONFIG.run if self.transposed else 1
        OFFSET: gl.constexpr = 4 * RUN * (1 if self.transposed else CONFIG.block_n)
        CODE: gl.constexpr = (
            f"{{ .reg .b32 place; add.u32 place, $2, $3; ld.shared.b32 $0, [place+{OFFSET}];"
            f" add.u32 place, $2, $4; ld.shared.b32 $1, [place+{OFFSET}]; }}"
        )
        words: gl.tuple = ()
        for at in gl.static_range(2, len(self.pipeline.buffers)):
            arguments = self.pipeline.tile(step, at), 4 * ACROSS * columns
            words += (gl.inline_asm(CODE, "=&r,=&r,r,r,r", arguments, columns.type),)
        return words


@gluon.jit
def steps_of(tile: WorkTile, CONFIG: gl.constexpr) -> gl.tensor:
    """A tile of zeros takes one, whose boxes lie past the end."""
    return gl.maximum(gl.cdiv(tile.stop - tile.start, CONFIG.block_k), 1)
