"""The producer warpgroup. It has TMA load each step's operands, and itself stages the scales and the zero points."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from jax_hopper.kernels.matmul import tile_scheduler
from jax_hopper.kernels.matmul.sm90 import descriptors, entries, stream_k
from jax_hopper.kernels.matmul.sm90.narrow import widening
from jax_hopper.kernels.matmul.sm90.narrow.stages import PRODUCER_WARPS, Stages, steps_of
from jax_hopper.kernels.matmul.tile_scheduler import WorkTile
from jax_hopper.kernels.sm90.aggregate import aggregate
from jax_hopper.kernels.sm90.tiles import READ_ONCE


@aggregate
class Producer:
    stages: Stages
    rhs: tma.tensor_descriptor
    lhs: tma.tensor_descriptor
    stacks: gl.tuple
    blocks: gl.tuple  # The entries that are staged.
    schedule: gl.tuple
    shares: gl.tuple  # Of stream-K, or none.

    @gluon.jit
    def locate(self, index: gl.tensor, CONFIG: gl.constexpr) -> WorkTile:
        return tile_scheduler.locate(self.schedule, index, CONFIG.block_m, CONFIG.block_n)

    @gluon.jit
    def load_tile(self, first_step: gl.tensor, tile: WorkTile, CONFIG: gl.constexpr) -> gl.tensor:
        """Returns the pipeline's step after the tile's."""
        STEP: gl.constexpr = CONFIG.block_k
        PER_BYTE: gl.constexpr = 8 // self.stages.format.bits
        BYTES: gl.constexpr = (CONFIG.block_n // PER_BYTE + 2 * CONFIG.block_m) * STEP
        pipeline, steps = self.stages.pipeline, steps_of(tile, CONFIG)
        of_lhs = descriptors.origin(self.lhs, self.stacks[0], tile.batch, 0, 0)
        of_rhs = descriptors.origin(self.rhs, self.stacks[1], tile.batch, tile.group, 0)
        columns, offsets = self.stages.places_of_entries(CONFIG)
        firsts = [entries.origin(each, tile, tile.column + columns) for each in self.blocks]
        loaded = self._load_entries(firsts, tile.start + offsets)
        pipeline.producers_acquire(first_step, tile)
        for done in range(steps):
            step, along = first_step + done, tile.start + done * STEP
            pipeline.producer_acquire(step)
            corner = (tile.column, along // PER_BYTE) if self.stages.transposed else (along, tile.column // PER_BYTE)
            _load_boxes(self.rhs, of_rhs, corner, pipeline.full(step), pipeline.tile(step), CONFIG.reads_once)
            _load_boxes(self.lhs, of_lhs, (tile.row, along), pipeline.full(step), pipeline.tile(step, 1), False)
            for at in gl.static_range(len(self.blocks)):
                values = entries.converted(self.blocks[at], firsts[at], along + offsets, loaded[at])
                pipeline.tile(step, 2 + at).store(widening.staged(values, at, self.stages.format, self.lhs.dtype))
            pipeline.producer_commit(step, BYTES // PRODUCER_WARPS)
            # A step ahead, which hides their latency.
            loaded = self._load_entries(firsts, along + STEP + offsets)
        return first_step + steps

    @gluon.jit
    def load_part(self, step: gl.tensor, tile: WorkTile, span: gl.tuple, CONFIG: gl.constexpr) -> gl.tensor:
        """For stream-K."""
        start, stop = span[0] * CONFIG.block_k, gl.minimum(span[1] * CONFIG.block_k, tile.stop)
        part = WorkTile(tile.batch, tile.group, tile.split, tile.row, tile.row_stop, tile.column, start, stop)
        return self.load_tile(step, part, CONFIG)

    @gluon.jit
    def _load_entries(self, firsts: gl.tuple, along: gl.tensor) -> gl.tuple:
        loaded: gl.tuple = ()
        for at in gl.static_range(len(self.blocks)):
            loaded += (gl.load(entries.address(self.blocks[at], firsts[at], along), eviction_policy="evict_first"),)
        return loaded


@gluon.jit
def _load_boxes(
    source: tma.tensor_descriptor,
    origin: gl.tuple,
    corner: gl.tuple,
    barrier: gl.shared_memory_descriptor,
    tile: gl.shared_memory_descriptor,
    IS_READ_ONCE: gl.constexpr,
) -> None:
    BOX: gl.constexpr = source.block_shape[-1]
    POLICY: gl.constexpr = READ_ONCE if IS_READ_ONCE else None
    for column in gl.static_range(0, gl.constexpr(tile.shape[1]), BOX):
        at = descriptors.coordinates(source, origin, corner[0], corner[1] + column)
        tma.async_load(source, at, barrier, tile.slice(column, BOX, 1), cache_policy=POLICY)


@gluon.jit
def produce(producer: Producer, handovers: gl.tuple, CONFIG: gl.constexpr) -> None:
    if CONFIG.stream_k:
        handovers[0].reset()
    step, tiles = gl.to_tensor(0), producer.shares[0].whole_tiles if CONFIG.stream_k else producer.schedule.tiles
    for index in range(gl.program_id(0), tiles, gl.num_programs(0)):
        tile = producer.locate(index, CONFIG)
        if tile.row < tile.row_stop:
            step = producer.load_tile(step, tile, CONFIG)
    if CONFIG.stream_k:
        step = stream_k.load_share(producer, handovers[0], step, CONFIG)
    # A tile of no rows is the end.
    producer.stages.pipeline.producers_acquire(step, (0, 0, 0, 0, 0))
    producer.stages.pipeline.producer_commit(step)
