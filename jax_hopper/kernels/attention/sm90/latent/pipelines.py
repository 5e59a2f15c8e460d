"""The latent kernel's pipelines, and the producer that fills them.

An item is 64 rows: a sequence's queries, and then each block of its keys. Its first `value_width` columns come in
parts, since shared memory lacks room for three whole items. The box of columns beyond them has a pipeline of its own.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jax_hopper.kernels.attention.sm90.operands import Head, TmaOperand
from jax_hopper.kernels.attention.split_kv import ranges
from jax_hopper.kernels.attention.split_kv.ranges import Bounds, Plan
from jax_hopper.kernels.sm90 import ptx
from jax_hopper.kernels.sm90.aggregate import aggregate
from jax_hopper.kernels.sm90.fragments import ROWS
from jax_hopper.kernels.sm90.pipeline import Pipeline
from jax_hopper.kernels.sm90.tiles import allocate_tiles

BOX = gl.constexpr(64)  # Columns, and also the keys of a block.
# An item's metadata. The steps are negative once there are no more sequences. The last three are for keys alone.
STEPS, SEQUENCE, SLOT, ROW, FIRST_KEY, LIVE_START, LIVE_STOP = map(gl.constexpr, range(7))


@aggregate
class LatentPipelines:
    last_box: Pipeline  # With the metadata. Once the scores are made, the weights P take its place.
    parts: Pipeline  # Each is released by the consumer that multiplies it by P.
    weights: Pipeline  # Says that P is ready, and has what rescales each row. It is released with `last_box`.
    config: gl.constexpr

    @gluon.jit
    def allocate(DTYPE: gl.constexpr, CONFIG: gl.constexpr) -> "LatentPipelines":
        rescales = gl.allocate_shared_memory(gl.float32, [CONFIG.stages, ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
        return LatentPipelines(
            Pipeline.over((allocate_tiles(DTYPE, CONFIG.stages, ROWS, BOX),), 8),
            Pipeline.over((allocate_tiles(DTYPE, CONFIG.part_stages, ROWS, CONFIG.part_width),), 4),
            Pipeline.over((rescales,), 8, 4),
            CONFIG,
        )

    @gluon.jit
    def part(self, item: gl.tensor, part: gl.tensor) -> gl.tensor:
        """Its index in `parts`."""
        return item * self.config.parts + part

    @gluon.jit
    def box(self, item: gl.tensor, INDEX: gl.constexpr) -> gl.shared_memory_descriptor:
        """Boxes are taken in order, and the first of each part waits for it."""
        if INDEX * BOX == self.config.value_width:
            self.last_box.consumer_wait(item)
            return self.last_box.tile(item)
        else:
            COLUMN: gl.constexpr = INDEX * BOX % self.config.part_width
            index = self.part(item, INDEX * BOX // self.config.part_width)
            if COLUMN == 0:
                self.parts.consumer_wait(index)
            return self.parts.tile(index).slice(COLUMN, BOX, 1)

    @gluon.jit
    def load(self, item: gl.tensor, source: Head, row: gl.tensor, metadata: gl.tuple) -> None:
        row = source.locate(row)
        for part in gl.static_range(gl.constexpr(self.config.parts)):
            _load(self.parts, self.part(item, part), source, row, part * self.config.part_width, ())
        _load(self.last_box, item, source, row, self.config.value_width, metadata)


@gluon.jit
def _load(
    pipeline: Pipeline, index: gl.tensor, source: Head, row: gl.tensor, COLUMN: gl.constexpr, metadata: gl.tuple
) -> None:
    BOXES: gl.constexpr = max(min(source.operand.size - COLUMN, pipeline.buffers[0].shape[2]) + BOX - 1, 0) // BOX
    pipeline.producer_acquire(index, metadata)
    if BOXES == 0:
        pipeline.producer_commit(index)
    else:
        source.load(row, pipeline.producer_expect_tx(index, 2 * ROWS * BOX * BOXES), pipeline.tile(index), COLUMN)


@gluon.jit
def _prefetch(source: Head, pool: gl.tensor, row: gl.tensor) -> None:
    """Into L2. With one head, the rows of a page lie together."""
    RUN: gl.constexpr = source.operand.descriptor.block_shape[2]
    slots = source.locate(row)
    for run in gl.static_range(BOX // RUN):
        slot = ptx.from_lane(slots, run)
        rows_before = source.own_batch.to(gl.int64) * source.operand.descriptor.shape[2] + slot
        ptx.prefetch(pool + rows_before * source.operand.size, 2 * RUN * source.operand.size, slot >= 0)


@gluon.jit
def _load_sequence(
    pipelines: LatentPipelines,
    query: TmaOperand,
    key: TmaOperand,
    pool: gl.tensor,
    bounds: Bounds,
    item: gl.tensor,
    tile: gl.tensor,
    sequence: gl.tensor,
    steps: gl.tuple,
    slot: gl.tensor,
) -> gl.tensor:
    (start, stop), keys, row = ranges.extent(bounds, sequence), Head.of(key, sequence, 0), tile * ROWS
    metadata = gl.maximum(steps[1] - steps[0], 0), sequence, slot, row
    pipelines.load(item, Head.of(query, sequence, 0), row, metadata)
    for step in range(steps[0], steps[1]):
        item += 1
        first = (start // BOX + step) * BOX
        if pool is not None:
            if (tile == 0) & (step + 1 < steps[1]):
                _prefetch(keys, pool, first + BOX)
        pipelines.load(item, keys, first, metadata + (first, start - first, stop - first))
    return item + 1


@gluon.jit
def producer(
    pipelines: LatentPipelines,
    query: TmaOperand,
    key: TmaOperand,
    pool: gl.tensor,
    bounds: Bounds,
    plan: Plan,
    located: gl.tuple,
    slot_ranges: gl.tensor,
) -> None:
    item = gl.to_tensor(0)
    item = ranges.walk(
        bounds, plan, located, slot_ranges, BOX, _load_sequence, (pipelines, query, key, pool, bounds), item
    )
    pipelines.last_box.producer_acquire(item, (-1,))
    pipelines.last_box.producer_commit(item)
