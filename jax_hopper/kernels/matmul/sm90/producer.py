"""The producer warp, which takes tiles or parts of them, and loads their operands for the consumers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from jax_hopper.kernels.matmul import tile_scheduler
from jax_hopper.kernels.matmul.sm90 import descriptors, stream_k
from jax_hopper.kernels.matmul.sm90.descriptors import BOX_ROWS
from jax_hopper.kernels.matmul.sm90.stages import OutputTile, Stages
from jax_hopper.kernels.matmul.tile_scheduler import WorkTile
from jax_hopper.kernels.sm90 import atomics, cluster
from jax_hopper.kernels.sm90.aggregate import aggregate
from jax_hopper.kernels.sm90.tiles import READ_ONCE


@aggregate
class Producer:
    stages: Stages
    lhs: tma.tensor_descriptor
    rhs_arrays: gl.tuple  # A gated product has two, whose boxes alternate in a tile.
    result: tma.tensor_descriptor
    stacks: gl.tuple  # Of those three.
    schedule: gl.tuple
    shares: gl.tuple  # Of stream-K, or none.
    counters: gl.tuple  # One that hands out the tiles, or none if each CTA takes every so many.

    @gluon.jit
    def locate(self, tile_index: gl.tensor, CONFIG: gl.constexpr) -> WorkTile:
        COLUMNS: gl.constexpr = CONFIG.block_n // len(self.rhs_arrays)
        if CONFIG.is_strip:
            # Spares the divisions that would come before the first load.
            zero = gl.to_tensor(0)
            return WorkTile(zero, zero, zero, zero, zero + 1, tile_index * COLUMNS, zero, self.schedule.k)
        else:
            return tile_scheduler.locate(self.schedule, tile_index, CONFIG.block_m, COLUMNS)

    @gluon.jit
    def load_tile(
        self,
        step: gl.tensor,
        tile: WorkTile,
        span: gl.tuple,
        resumes: gl.tensor,
        is_sent: gl.tensor,
        CONFIG: gl.constexpr,
    ) -> gl.tensor:
        """`span` says which of the tile's steps. Returns the pipeline's step after them."""
        BLOCK_K: gl.constexpr = self.lhs.block_shape[-1]
        row = tile.row + cluster.rank(CONFIG.cluster) * CONFIG.consumers * BOX_ROWS
        lhs = descriptors.origin(self.lhs, self.stacks[0], tile.batch, 0, tile.stop)
        rhs = descriptors.origin(self.rhs_arrays[0], self.stacks[1], tile.batch, tile.group, tile.stop)
        result = descriptors.origin(self.result, self.stacks[2], tile.batch, tile.split, tile.row_stop)
        start, steps = tile.start + span[0] * BLOCK_K, span[1] - span[0]
        out = OutputTile(steps, tile.batch, row, tile.column, result, gl.to_tensor(resumes), gl.to_tensor(is_sent))
        self.stages.send_tile(step, out)
        for done in range(steps):
            self._load_step(step + done, (lhs, rhs), (row, tile.column, start + done * BLOCK_K), CONFIG)
        return step + steps

    @gluon.jit
    def _load_step(self, step: gl.tensor, origins: gl.tuple, corner: gl.tuple, CONFIG: gl.constexpr) -> None:
        BOXES: gl.constexpr = CONFIG.block_n // BOX_ROWS
        RHS_COUNT: gl.constexpr = len(self.rhs_arrays)
        pipeline, (row, column, along) = self.stages.pipeline, corner
        pipeline.producer_acquire(step)
        BYTES: gl.constexpr = (
            CONFIG.consumers * self.lhs.block_type.nbytes + BOXES * self.rhs_arrays[0].block_type.nbytes
        )
        barrier = pipeline.producer_expect_tx(step, BYTES)
        for box in gl.static_range(BOXES):
            across = column + box // RHS_COUNT * BOX_ROWS
            at = _corner(self.rhs_arrays[0], origins[1], along, across, self.stages.rhs_transposed)
            target = pipeline.tile(step).slice(box * BOX_ROWS, BOX_ROWS, 0 if self.stages.rhs_transposed else 1)
            if CONFIG.is_strip:
                tma.async_load(self.rhs_arrays[box % RHS_COUNT], at, barrier, target, cache_policy=READ_ONCE)
            elif CONFIG.cluster == 1:
                tma.async_load(self.rhs_arrays[box % RHS_COUNT], at, barrier, target)
            else:
                is_own = cluster.rank(CONFIG.cluster) == box % CONFIG.cluster
                cluster.load_for_all("hopper_matmul", box % RHS_COUNT, at, barrier, target, CONFIG.cluster, is_own)
        for group in gl.static_range(gl.constexpr(CONFIG.consumers)):
            at = _corner(self.lhs, origins[0], row + group * BOX_ROWS, along, self.stages.lhs_transposed)
            tma.async_load(self.lhs, at, barrier, pipeline.tile(step, 1 + group).slice(0, CONFIG.lhs_rows, 0))


@gluon.jit
def _corner(
    source: tma.tensor_descriptor, origin: gl.tuple, row: gl.tensor, column: gl.tensor, TRANSPOSED: gl.constexpr
) -> gl.tuple:
    return descriptors.coordinates(source, origin, column if TRANSPOSED else row, row if TRANSPOSED else column)


@gluon.jit
def produce(producer: Producer, exchanges: gl.tuple, CONFIG: gl.constexpr) -> None:
    if CONFIG.stream_k:
        exchanges[0].reset()
    if CONFIG.cluster_k > 1:
        cluster.arrive()
        step = _load_split(producer, CONFIG)
        cluster.wait()
    else:
        if CONFIG.cluster > 1:
            cluster.join()
        step = _load_whole_tiles(producer, CONFIG)
    if CONFIG.stream_k:
        step = _load_share(producer, exchanges[0], step, CONFIG)
    producer.stages.pipeline.producer_acquire(step, (0,))
    producer.stages.pipeline.producer_commit(step)
    if CONFIG.cluster > 1:
        # This CTA must not end while the other one's warps have yet to signal it.
        for later in gl.static_range(1, gl.constexpr(CONFIG.stages)):
            producer.stages.pipeline.producer_acquire(step + later)


@gluon.jit
def _load_whole_tiles(producer: Producer, CONFIG: gl.constexpr) -> gl.tensor:
    step, tile_index = gl.to_tensor(0), gl.program_id(0) // CONFIG.cluster
    while tile_index < (producer.shares[0].whole_tiles if CONFIG.stream_k else producer.schedule.tiles):
        tile = producer.locate(tile_index, CONFIG)
        if tile.row < tile.row_stop:
            # A tile of zeros takes one step, whose boxes lie past the end.
            steps = gl.maximum(gl.cdiv(tile.stop - tile.start, producer.lhs.block_shape[-1]), 1)
            step = producer.load_tile(step, tile, (0, steps), False, False, CONFIG)
        if len(producer.counters) == 0:
            tile_index += gl.num_programs(0) // CONFIG.cluster
        else:
            tile_index = gl.num_programs(0) + atomics.fetch_add(producer.counters[0])
    return step


@gluon.jit
def _load_split(producer: Producer, CONFIG: gl.constexpr) -> gl.tensor:
    """Steps past the end of K load zeros."""
    tile, rank = producer.locate(gl.program_id(0) // CONFIG.cluster_k, CONFIG), cluster.rank(CONFIG.cluster_k)
    steps = gl.cdiv(tile.stop, CONFIG.cluster_k * producer.lhs.block_shape[-1])
    return producer.load_tile(gl.to_tensor(0), tile, (rank * steps, (rank + 1) * steps), False, rank > 0, CONFIG)


@gluon.jit
def _load_share(producer: Producer, handover: stream_k.Handover, step: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
    """Last tile first. A head is then ready before it is wanted, and all CTAs stay near each other along K."""
    index, clusters = gl.program_id(0) // CONFIG.cluster, gl.num_programs(0) // CONFIG.cluster
    first_tile, cut = stream_k.cut(producer.shares[0], index, clusters)
    tile_index, stop = stream_k.cut(producer.shares[0], index + 1, clusters)
    while tile_index >= first_tile:
        if stop > 0:
            tile, start = producer.locate(tile_index, CONFIG), gl.to_tensor(0)
            if tile_index == first_tile and cut > 0:
                start = cut * handover.can_resume(cut)
            step = producer.load_tile(step, tile, (start, stop), start > 0, stop < producer.shares[0].steps, CONFIG)
        tile_index, stop = tile_index - 1, producer.shares[0].steps
    return step
