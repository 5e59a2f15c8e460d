"""The forward kernels' pipelines, and the warp that takes their tiles and loads them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jax_hopper.kernels.attention import block_mask, distances, score
from jax_hopper.kernels.attention.block_mask import BlockMask
from jax_hopper.kernels.attention.lookups import look_up
from jax_hopper.kernels.attention.score import ScoreFunction
from jax_hopper.kernels.attention.sm90 import token_scales, vectors
from jax_hopper.kernels.attention.sm90.operands import Head, TmaOperand, tile_bytes
from jax_hopper.kernels.attention.sm90.vectors import Staged, Vectors
from jax_hopper.kernels.attention.sm90.zero_fill import PaddedRows
from jax_hopper.kernels.common.strided import divide
from jax_hopper.kernels.sm90 import fragments
from jax_hopper.kernels.sm90.aggregate import aggregate
from jax_hopper.kernels.sm90.pipeline import Pipeline
from jax_hopper.kernels.sm90.tile_scheduler import TileScheduler

# In place of whether a block is partial: a split that has no blocks of its own visits another's, and sees none of it.
HIDDEN = gl.constexpr(2)
# In place of a narrow block's first key: no step follows.
END = gl.constexpr(-1)


@aggregate
class ForwardPipelines:
    queries: Pipeline  # A stage for each consumer. Metadata: a `WorkTile`, and the bits of any sink and value scale.
    keys: Pipeline  # Metadata: the block's first key, and whether the block is partial.
    values: Pipeline  # One step behind the keys.
    by_query: Staged  # In the stages of the queries.
    by_key: Staged  # They arrive with the values, but are in step with the keys.
    config: gl.constexpr
    size: gl.constexpr  # Of a query or key, which may not fill its tile.
    is_split: gl.constexpr

    @gluon.jit
    def by_key_at(self, step: gl.tensor) -> Staged:
        return self.by_key.at((step.to(gl.uint32) % self.config.by_key_stages).to(gl.int32))


@gluon.jit
def _load_queries(
    pipelines: ForwardPipelines, index: gl.tensor, source: Head, by_query: Vectors, place: gl.tuple, metadata: gl.tuple
) -> None:
    pipeline = pipelines.queries
    pipeline.producer_acquire(index, metadata)
    barrier = pipeline.producer_expect_tx(index, tile_bytes(source.operand) + vectors.stage_bytes(by_query))
    source.load(metadata[2], barrier, pipeline.tile(index))
    pipelines.by_query.at(pipeline.stage(index)).load(by_query, place, barrier)


@gluon.jit
def _load_values(
    pipelines: ForwardPipelines,
    index: gl.tensor,
    source: Head,
    rows: PaddedRows,
    by_key: Vectors,
    place: gl.tuple,
    of_scales: gl.tuple = (),
) -> None:
    pipeline = pipelines.values
    pipeline.producer_acquire(index)
    if len(of_scales) > 0:
        targets = pipelines.by_key_at(index).buffers[len(by_key.descriptors) :]
        token_scales.copy(by_key.scales, of_scales, targets, pipeline.full(index))
    if index == 0:
        barrier = pipeline.producer_expect_tx(index, vectors.stage_bytes(by_key))
    else:
        BYTES: gl.constexpr = vectors.stage_bytes(by_key) + tile_bytes(source.operand)
        barrier = pipeline.producer_expect_tx(index, BYTES, rows.are_mixed())
        source.load(rows.first, barrier, pipeline.tile(index))
    pipelines.by_key_at(index).load(by_key, place, barrier)


@gluon.jit
def _skip(pipeline: Pipeline, index: gl.tensor, metadata: gl.tuple = ()) -> None:
    """Commits a stage as it is, for a product whose result is not used."""
    pipeline.producer_acquire(index, metadata)
    pipeline.producer_commit(index)


@gluon.jit
def _padded_in_front(mask: BlockMask, BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr) -> tuple[BlockMask, gl.tensor]:
    """Moves consumers that have no queries from the last tile to the first, which causality makes the shortest.

    Also gives their number of rows. Lists are made for unmoved tiles, and square tiles would gain a partial block.
    """
    if mask.lists is None and BLOCK_M != BLOCK_N:
        spare = (BLOCK_M - 1 - (mask.rows - 1) % BLOCK_M) // fragments.ROWS * fragments.ROWS
        window = (mask.rows + spare, mask.columns, mask.left + spare, mask.right - spare)
        return BlockMask(*window, None, None, None, None, None), spare
    else:
        # Without its function, whose constants would become tensors.
        return BlockMask(*mask[:9], None, mask.lists, mask.counts, mask.transposed), 0


@gluon.jit
def producer(
    pipelines: ForwardPipelines,
    query: TmaOperand,
    key: TmaOperand,
    value: TmaOperand,
    by_query: Vectors,
    by_key: Vectors,
    mask: BlockMask,
    score_fn: ScoreFunction,
    splits: gl.tensor,
    scheduler: TileScheduler,
) -> None:
    """Any `splits` are the last batch axis."""
    BLOCK_M: gl.constexpr = pipelines.config.consumers * fragments.ROWS
    BLOCK_N: gl.constexpr = key.rows
    BY_DISTANCE: gl.constexpr = vectors.has_distances(by_key.names)
    step, work = gl.to_tensor(0), gl.to_tensor(0)
    values, rows = Head(value, step, step, step), PaddedRows(step, step, value.padding is not None)
    padded, spare = _padded_in_front(mask, BLOCK_M, BLOCK_N)
    tile_index = scheduler.first()
    while scheduler.is_valid(tile_index):
        batch_head, rank = scheduler.locate(tile_index)
        batch, head = divide(batch_head, query.descriptor.shape[1])
        tile = scheduler.tiles_per_head - 1 - rank
        cursor, steps = block_mask.block_range(padded, batch, head, tile, BLOCK_M, BLOCK_N)
        if pipelines.is_split:
            split = divide(batch, splits)[1]
            start, stop = divide(steps * split, splits)[0], divide(steps * (split + 1), splits)[0]
            cursor, steps, is_idle = cursor + start, gl.maximum(stop - start, 1), start == stop
        queries, keys, next_values = Head.of(query, batch, head), Head.of(key, batch, head), Head.of(value, batch, head)
        scale = score.scale_of(score_fn, batch) * score.key_scale_of(score_fn, batch, keys.own_head)
        if score_fn.query_scale is not None and score_fn.query_scale.row_stride is None:
            scale *= look_up(score_fn.query_scale, batch, 0, head)
        floats: gl.tuple = (scale,) if score_fn.sinks is None else (scale, look_up(score_fn.sinks, batch, head))
        if score_fn.value_scale is not None:
            floats += (look_up(score_fn.value_scale, batch, keys.own_head),)
        bits: gl.tuple = [x.to(gl.int32, bitcast=True) for x in floats]
        for done in range(steps):
            # Nearest keys first: they tend to score highest, which spares later rescaling.
            column, is_partial = block_mask.block_at(padded, cursor, steps - 1 - done, tile, BLOCK_M, BLOCK_N)
            kind = gl.where(is_idle, HIDDEN, is_partial.to(gl.int32)) if pipelines.is_split else is_partial
            located = keys.locate(column)
            for turn in gl.static_range(2):
                # Float8 values go first, since they have yet to be transposed.
                if turn == query.descriptor.dtype.is_fp8():
                    pipelines.keys.producer_acquire(step, (column, kind))
                    barrier = pipelines.keys.producer_expect_tx(step, tile_bytes(key))
                    keys.load(located, barrier, pipelines.keys.tile(step))
                else:
                    least: gl.tuple = ()
                    if BY_DISTANCE:
                        least = (distances.least_entry(mask.rows, (tile + 1) * BLOCK_M - spare, column),)
                    of_scales: gl.tuple = ()
                    if len(by_key.scales) > 0:
                        own_rows = PaddedRows.at(value.padding, batch, column, mask.columns, is_partial, BLOCK_N)
                        of_scales = (batch, head, token_scales.slots(value, batch, own_rows, mask.columns))
                    _load_values(pipelines, step, values, rows, by_key, (batch, batch_head, column) + least, of_scales)
            next_rows = PaddedRows.at(value.padding, batch, column, mask.columns, is_partial, BLOCK_N)
            if value.pages is not None:
                # One look-up serves both. Values that are all padding are read from before the pool, as zeros.
                slots = gl.where(next_rows.first == column, located, -BLOCK_N)
                next_rows = PaddedRows(slots, next_rows.word, next_rows.may_be_padded)
            rows.fill(pipelines.values, step, 1)
            if done == 0:
                for consumer in gl.static_range(gl.constexpr(pipelines.config.consumers)):
                    row = tile * BLOCK_M + consumer * fragments.ROWS - spare
                    row = gl.where(row < 0, mask.rows, row)  # Past the end, nothing is read or written.
                    metadata = (batch, head, row, steps) + bits
                    place = (batch, batch_head, row // fragments.ROWS * fragments.ROWS)
                    _load_queries(pipelines, work + consumer, queries, by_query, place, metadata)
            values, rows = next_values, next_rows
            step += 1
        work += pipelines.config.consumers
        tile_index = scheduler.next()
    # One more step carries the last tile's last product.
    _skip(pipelines.keys, step, (END if key.descriptor.dtype.primitive_bitwidth == 8 else 0, 0))
    _load_values(pipelines, step, values, rows, by_key, (0, 0, 0))
    rows.fill(pipelines.values, step, 1)
    for consumer in gl.static_range(gl.constexpr(pipelines.config.consumers)):
        _skip(pipelines.queries, work + consumer, (0, 0, 0, 0))
