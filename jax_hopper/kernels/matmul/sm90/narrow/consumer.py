"""The main loop of a consumer warpgroup, which multiplies out 64 columns of each tile, and its epilogue."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_init, warpgroup_mma_wait

from jax_hopper.kernels.matmul import epilogue
from jax_hopper.kernels.matmul.sm90.narrow import entries, weights, widening
from jax_hopper.kernels.matmul.sm90.narrow.weights import PIECE
from jax_hopper.kernels.matmul.tile_scheduler import WorkTile
from jax_hopper.kernels.sm90 import fragments
from jax_hopper.kernels.sm90.aggregate import aggregate
from jax_hopper.kernels.sm90.pipeline import Pipeline

# Results pass through shared memory, so many rows at a time, to be stored in whole rows.
STAGED_ROWS = gl.constexpr(32)


@aggregate
class Consumer:
    pipeline: Pipeline  # A stage holds the weights, and then the rows.
    blocks: gl.tuple  # The zero points and the scales. Either may be None.
    format: gl.tuple
    epilogue_params: gl.tuple
    results: gl.tuple  # And any pre-activation.
    schedule: gl.tuple
    chunks: gl.tensor  # Of eight columns, in a row of the results.
    transposed: gl.constexpr

    @gluon.jit
    def receive_tile(self, step: gl.tensor) -> WorkTile:
        self.pipeline.consumer_wait(step)
        return WorkTile(*[self.pipeline.metadata(step, word) for word in (0, 1, 2, 3, 4, 5, 6, 7)])

    @gluon.jit
    def multiply(
        self, tile: WorkTile, span: gl.tuple, columns: gl.tensor, CONSUMER: gl.constexpr, CONFIG: gl.constexpr
    ) -> gl.tensor:
        """The sums of the steps in `span`. One piece is widened while the last is multiplied."""
        STEP: gl.constexpr = CONFIG.block_k
        pipeline = self.pipeline
        zeros_at, scales_at = [entries.origin(own, tile, columns) for own in self.blocks]
        offset = weights.offset(pipeline.tile(span[0]), CONSUMER, self.format.bits, self.transposed)
        sums, along = fragments.zeros(CONFIG.block_m), tile.start
        next_zeros = entries.load(self.blocks[0], zeros_at, along, STEP)
        next_scales = entries.load(self.blocks[1], scales_at, along, STEP)
        for step in range(span[0], span[1]):
            zeros = entries.converted(self.blocks[0], zeros_at, along, next_zeros, STEP)
            factors = entries.converted(self.blocks[1], scales_at, along, next_scales, STEP)
            along += STEP
            next_zeros = _load_next(self.blocks[0], zeros_at, along, next_zeros, STEP)
            next_scales = _load_next(self.blocks[1], scales_at, along, next_scales, STEP)
            pipeline.consumer_wait(step)
            ahead = weights.load(pipeline.tile(step), offset, 0, self.format.bits, self.transposed)
            acc = warpgroup_mma_init(sums)
            for piece in gl.static_range(STEP // PIECE):
                words = ahead
                if piece + 1 < STEP // PIECE:
                    ahead = weights.load(pipeline.tile(step), offset, piece + 1, self.format.bits, self.transposed)
                rows = pipeline.tile(step, 1).slice(piece * PIECE, PIECE, 1).permute((1, 0))
                scales = () if self.format.scales_sums else _of_piece(factors, piece, STEP)
                pairs = widening.widen(words, _of_piece(zeros, piece, STEP), scales, self.format, rows.dtype)
                acc = warpgroup_mma(fragments.as_lhs(pairs, rows), rows, acc, is_async=True)
                warpgroup_mma_wait(1, deps=[acc])
            # If a product ran on into the next step, the assembler would await each at once.
            sums = warpgroup_mma_wait(0, deps=[acc])
            pipeline.consumer_release(step)
        if self.format.scales_sums:
            sums *= fragments.along_rows(
                entries.converted(self.blocks[1], scales_at, along, next_scales, STEP)[0], sums
            )
        # The scales that a tile of zeros reads are another group's, and may be NaN.
        return gl.where(tile.start < tile.stop, sums, 0.0)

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
        values = weights.in_order(sums.to(target.dtype.element_ty), self.format.bits, self.transposed)
        rows = row + gl.arange(0, values.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
        columns = first // fragments.ROWS * fragments.ROWS + gl.arange(0, fragments.ROWS, gl.SliceLayout(0, LAYOUT))
        matrix, width = tile.batch.to(gl.int64) * self.schedule.splits + tile.split, 8 * self.chunks
        offsets = (matrix * self.schedule.rows + rows) * width + columns[None, :]
        gl.store(
            target + offsets, gl.convert_layout(values, LAYOUT), (rows < tile.row_stop) & (columns[None, :] < width)
        )


@gluon.jit
def _load_next(
    own: entries.Entries, first: gl.tensor, along: gl.tensor, last: gl.tuple, STEP: gl.constexpr
) -> gl.tuple:
    if own is not None:
        if own.block_k is not None:
            last = entries.load(own, first, along, STEP)
    return last


@gluon.jit
def _of_piece(values: gl.tuple, INDEX: gl.constexpr, STEP: gl.constexpr) -> gl.tuple:
    if len(values) == 0:
        return ()
    else:
        return (values[INDEX * PIECE * len(values) // STEP],)


@gluon.jit
def steps_of(tile: WorkTile, CONFIG: gl.constexpr) -> gl.tensor:
    """A tile of zeros takes one, whose boxes lie past the end."""
    return gl.maximum(gl.cdiv(tile.stop - tile.start, CONFIG.block_k), 1)


@gluon.jit
def consume(consumer: Consumer, CONSUMER: gl.constexpr, CONFIG: gl.constexpr) -> None:
    step = gl.to_tensor(0)
    tile = consumer.receive_tile(step)
    while tile.row < tile.row_stop:
        first, stop = tile.column + CONSUMER * fragments.ROWS, step + steps_of(tile, CONFIG)
        columns = first + weights.columns(consumer.format.bits, consumer.transposed)
        consumer.write(tile, first, columns, 0, consumer.multiply(tile, (step, stop), columns, CONSUMER, CONFIG))
        step = stop
        tile = consumer.receive_tile(step)
