"""The pipeline from the producer to the consumers, and the metadata that tells them of each tile."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from jax_hopper.kernels.matmul.sm90 import block_scales
from jax_hopper.kernels.matmul.sm90.descriptors import BOX_ROWS
from jax_hopper.kernels.sm90.aggregate import aggregate
from jax_hopper.kernels.sm90.pipeline import Pipeline
from jax_hopper.kernels.sm90.tiles import allocate_tiles


@aggregate
class OutputTile:
    """Where a consumer writes. No steps means no more tiles."""

    steps: gl.tensor
    batch: gl.tensor  # Of the epilogue's operands.
    row: gl.tensor
    column: gl.tensor
    origin: gl.tuple
    resumes: gl.tensor  # Whether its sums begin as another CTA's.
    is_sent: gl.tensor  # Whether they go to another CTA, which writes the tile.


@aggregate
class Stages:
    """A stage holds one step: a tile of `rhs`, a box of `lhs` for each consumer, and any scales of the two."""

    pipeline: Pipeline
    lhs_transposed: gl.constexpr
    rhs_transposed: gl.constexpr
    cuts_tiles: gl.constexpr
    producer_warps: gl.constexpr

    @gluon.jit
    def allocate(
        TYPES: gl.constexpr, TRANSPOSED: gl.constexpr, BLOCK_K: gl.constexpr, WARPS: gl.constexpr, CONFIG: gl.constexpr
    ) -> "Stages":
        if TRANSPOSED[1]:
            buffers: gl.tuple = (allocate_tiles(TYPES[1], CONFIG.stages, CONFIG.block_n, BLOCK_K),)
        else:
            buffers = (allocate_tiles(TYPES[1], CONFIG.stages, BLOCK_K, CONFIG.block_n),)
        for _ in gl.static_range(gl.constexpr(CONFIG.consumers)):
            buffers += (allocate_tiles(TYPES[0], CONFIG.stages, BOX_ROWS, BLOCK_K),)
        return Stages(
            Pipeline.over(
                buffers + block_scales.allocate(CONFIG), 4 * CONFIG.consumers, WARPS, CONFIG.ctas, CONFIG.cluster > 1
            ),
            TRANSPOSED[0],
            TRANSPOSED[1],
            CONFIG.stream_k or CONFIG.cluster_k > 1,
            WARPS,
        )

    @gluon.jit
    def send_tile(self, step: gl.tensor, tile: OutputTile) -> None:
        """On the tile's first step."""
        words = (tile.steps, tile.batch, tile.row, tile.column) + tile.origin
        self.send_words(step, words + (tile.resumes, tile.is_sent) if self.cuts_tiles else words)

    @gluon.jit
    def send_words(self, step: gl.tensor, words: gl.tuple) -> None:
        if self.producer_warps == 1:
            self.pipeline.producer_acquire(step, words)
        else:
            self.pipeline.producers_acquire(step, words)

    @gluon.jit
    def wait(self, step: gl.tensor) -> None:
        self.pipeline.consumer_wait(step)
        if self.producer_warps > 1:
            # Unlike TMA, `cp.async` does not write through the proxy by which `wgmma` reads.
            fence_async_shared()

    @gluon.jit
    def receive_tile(self, step: gl.tensor, CONSUMER: gl.constexpr) -> OutputTile:
        self.pipeline.consumer_wait(step)
        row = self.pipeline.metadata(step, 2) + CONSUMER * BOX_ROWS
        matrix, shift, steps, batch, column = [self.pipeline.metadata(step, word) for word in (4, 5, 0, 1, 3)]
        resumes, is_sent = False, False
        if self.cuts_tiles:
            resumes, is_sent = [self.pipeline.metadata(step, word) != 0 for word in (6, 7)]
        return OutputTile(steps, batch, row, column, (matrix, shift), gl.to_tensor(resumes), gl.to_tensor(is_sent))

    @gluon.jit
    def lhs(self, step: gl.tensor, CONSUMER: gl.constexpr) -> gl.shared_memory_descriptor:
        tile = self.pipeline.tile(step, 1 + CONSUMER)
        return tile.permute((1, 0)) if self.lhs_transposed else tile

    @gluon.jit
    def rhs(self, step: gl.tensor, COLUMN: gl.constexpr, COLUMNS: gl.constexpr) -> gl.shared_memory_descriptor:
        tile = self.pipeline.tile(step).slice(COLUMN, COLUMNS, 0 if self.rhs_transposed else 1)
        return tile.permute((1, 0)) if self.rhs_transposed else tile
