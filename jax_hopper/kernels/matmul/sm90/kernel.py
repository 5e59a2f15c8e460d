"""The kernel. It is persistent: one producer warp takes tiles and loads their operands for the consumers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from jax_hopper.kernels.matmul import tile_scheduler
from jax_hopper.kernels.matmul.epilogue import Epilogue
from jax_hopper.kernels.matmul.sm90 import descriptors
from jax_hopper.kernels.matmul.sm90.consumer import consumer
from jax_hopper.kernels.matmul.sm90.descriptors import BOX_ROWS, STAGED_BOXES
from jax_hopper.kernels.matmul.sm90.stages import OutputTile, Stages
from jax_hopper.kernels.matmul.sm90.stores import Stores
from jax_hopper.kernels.matmul.tile_scheduler import Schedule
from jax_hopper.kernels.sm90 import atomics, cluster
from jax_hopper.kernels.sm90.aggregate import aggregate
from jax_hopper.kernels.sm90.tiles import allocate_tiles


@aggregate
class Producer:
    stages: Stages
    lhs: tma.tensor_descriptor
    rhs_arrays: gl.tuple  # A gated product has two, whose boxes alternate in a tile.
    result: tma.tensor_descriptor
    stacks: gl.tuple  # Of those three.
    schedule: gl.tuple
    counters: gl.tuple  # One that hands out the tiles, or none if each CTA takes every so many.

    @gluon.jit
    def load_tile(self, step: gl.tensor, tile: tile_scheduler.WorkTile, CONFIG: gl.constexpr) -> gl.tensor:
        """Returns the step after the tile's last."""
        BLOCK_K: gl.constexpr = self.lhs.block_shape[-1]
        row = tile.row + cluster.rank(CONFIG.cluster) * CONFIG.consumers * BOX_ROWS
        lhs = descriptors.origin(self.lhs, self.stacks[0], tile.batch, 0, tile.stop)
        rhs = descriptors.origin(self.rhs_arrays[0], self.stacks[1], tile.batch, tile.group, tile.stop)
        result = descriptors.origin(self.result, self.stacks[2], tile.batch, tile.split, tile.row_stop)
        # A tile of zeros takes one step, whose boxes lie past the end.
        steps = gl.maximum(gl.cdiv(tile.stop - tile.start, BLOCK_K), 1)
        self.stages.send_tile(step, OutputTile(steps, tile.batch, row, tile.column, result))
        for done in range(steps):
            self._load_step(step + done, (lhs, rhs), (row, tile.column, tile.start + done * BLOCK_K), CONFIG)
        return step + steps

    @gluon.jit
    def _load_step(self, step: gl.tensor, origins: gl.tuple, corner: gl.tuple, CONFIG: gl.constexpr) -> None:
        BOXES: gl.constexpr = CONFIG.block_n // BOX_ROWS
        RHS_COUNT: gl.constexpr = len(self.rhs_arrays)
        pipeline, (row, column, along) = self.stages.pipeline, corner
        pipeline.producer_acquire(step)
        barrier = pipeline.producer_expect_tx(step, (CONFIG.consumers + BOXES) * self.lhs.block_type.nbytes)
        for box in gl.static_range(BOXES):
            across = column + box // RHS_COUNT * BOX_ROWS
            at = _corner(self.rhs_arrays[0], origins[1], along, across, self.stages.rhs_transposed)
            target = pipeline.tile(step).slice(box * BOX_ROWS, BOX_ROWS, 0 if self.stages.rhs_transposed else 1)
            if CONFIG.cluster == 1:
                tma.async_load(self.rhs_arrays[box % RHS_COUNT], at, barrier, target)
            else:
                is_own = cluster.rank(CONFIG.cluster) == box % CONFIG.cluster
                cluster.load_for_all("hopper_matmul", box % RHS_COUNT, at, barrier, target, CONFIG.cluster, is_own)
        for group in gl.static_range(gl.constexpr(CONFIG.consumers)):
            at = _corner(self.lhs, origins[0], row + group * BOX_ROWS, along, self.stages.lhs_transposed)
            tma.async_load(self.lhs, at, barrier, pipeline.tile(step, 1 + group))


@gluon.jit
def _corner(
    source: tma.tensor_descriptor, origin: gl.tuple, row: gl.tensor, column: gl.tensor, TRANSPOSED: gl.constexpr
) -> gl.tuple:
    return descriptors.coordinates(source, origin, column if TRANSPOSED else row, row if TRANSPOSED else column)


@gluon.jit
def _producer(producer: Producer, CONFIG: gl.constexpr) -> None:
    ROWS: gl.constexpr = CONFIG.cluster * CONFIG.consumers * BOX_ROWS
    if CONFIG.cluster > 1:
        cluster.join()
    step, tile_index = gl.to_tensor(0), gl.program_id(0) // CONFIG.cluster
    while tile_index < producer.schedule.tiles:
        tile = tile_scheduler.locate(producer.schedule, tile_index, ROWS, CONFIG.block_n // len(producer.rhs_arrays))
        if tile.row < tile.row_stop:
            step = producer.load_tile(step, tile, CONFIG)
        if len(producer.counters) == 0:
            tile_index += gl.num_programs(0) // CONFIG.cluster
        else:
            tile_index = gl.num_programs(0) + atomics.fetch_add(producer.counters[0])
    producer.stages.pipeline.producer_acquire(step, (0,))
    producer.stages.pipeline.producer_commit(step)
    if CONFIG.cluster > 1:
        # This CTA must not end while the other one's warps have yet to signal it.
        for later in gl.static_range(1, gl.constexpr(CONFIG.stages)):
            producer.stages.pipeline.producer_acquire(step + later)


@gluon.jit
def _present(values: gl.tuple) -> gl.tuple:
    kept: gl.tuple = ()
    for index in gl.static_range(len(values)):
        if values[index] is not None:
            kept += (values[index],)
    return kept


@gluon.jit
def hopper_matmul(
    # These two come first for `cluster.load_for_all`.
    rhs: tma.tensor_descriptor,
    up: tma.tensor_descriptor,
    lhs: tma.tensor_descriptor,
    stacks: gl.tuple,
    schedule: Schedule,
    counter: gl.tensor,
    epilogue_params: Epilogue,
    result: tma.tensor_descriptor,
    preactivation: tma.tensor_descriptor,
    up_sums: tma.tensor_descriptor,
    TRANSPOSED: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    stages = Stages.allocate((lhs.dtype, rhs.dtype), TRANSPOSED, lhs.block_shape[-1], CONFIG)
    producer = Producer(stages, lhs, _present((rhs, up)), result, stacks, schedule, _present((counter,)))
    written = _present((result, preactivation, up_sums))
    stores: gl.tuple = ()
    for _ in gl.static_range(gl.constexpr(CONFIG.consumers)):
        staging = allocate_tiles(result.dtype, 1, BOX_ROWS, STAGED_BOXES * result.block_shape[-1]).index(0)
        stores += (Stores(written, staging, epilogue_params, CONFIG.block_n // 2, up is not None),)
    if CONFIG.consumers == 1:
        gl.warp_specialize([(consumer, (stages, stores[0], 0, CONFIG)), (_producer, (producer, CONFIG))], [1], [40])
    elif CONFIG.cluster == 1:
        gl.warp_specialize(
            [
                (consumer, (stages, stores[0], 0, CONFIG)),
                (consumer, (stages, stores[1], 1, CONFIG)),
                (_producer, (producer, CONFIG)),
            ],
            [4, 1],
            [232, 40],
        )
    else:
        # Triton would pad the producer's warpgroup with three warps that never join the cluster.
        gl.warp_specialize(
            [
                (consumer, (stages, stores[0], 0, CONFIG)),
                (consumer, (stages, stores[1], 1, CONFIG)),
                (_producer, (producer, CONFIG)),
                (cluster.join, ()),
                (cluster.join, ()),
            ],
            [4, 1, 1, 2],
            [232, 40, 40, 40],
        )
