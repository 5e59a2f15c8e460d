"""The producer, which takes tiles or parts of them, and loads their operands for the consumers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from jax_hopper.kernels.matmul import tile_scheduler
from jax_hopper.kernels.matmul.sm90 import block_scales, descriptors, indexed, stream_k
from jax_hopper.kernels.matmul.sm90.descriptors import BOX_ROWS
from jax_hopper.kernels.matmul.sm90.stages import OutputTile, Stages
from jax_hopper.kernels.matmul.tile_scheduler import WorkTile
from jax_hopper.kernels.sm90 import atomics, cluster, ptx
from jax_hopper.kernels.sm90.aggregate import aggregate
from jax_hopper.kernels.sm90.tiles import READ_ONCE


@aggregate
class Producer:
    stages: Stages
    lhs: tma.tensor_descriptor
    rhs_arrays: gl.tuple  # A gated product has two, whose boxes alternate in a tile.
    up_starts: gl.tuple  # The column at which the second begins, if they are one array.
    second: gl.tuple  # Like `lhs` and `rhs`, for a product that is added. Or none.
    results: gl.tuple  # The first, if there is any, is the result's descriptor.
    stacks: gl.tuple  # Of `lhs`, `rhs` and the result.
    gathers: gl.tuple  # For `lhs` and `rhs`, each in place of its descriptor, or None.
    scales: gl.tuple  # For the blocks of two float8 operands, or none.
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
        result = descriptors.without_descriptor(tile.row_stop)
        if len(self.results) > 0:
            result = descriptors.origin(self.results[0], self.stacks[2], tile.batch, tile.split, tile.row_stop)
        start, steps = tile.start + span[0] * BLOCK_K, span[1] - span[0]
        total = steps << (len(self.second) > 0)
        batch = tile.batch if self.schedule.row_groups is None else gl.where(tile.start < tile.stop, tile.group + 1, 0)
        out = OutputTile(total, batch, row, tile.column, result, gl.to_tensor(resumes), gl.to_tensor(is_sent))
        indices = self._look_up(tile, start, CONFIG)
        firsts = block_scales.origins(self.scales, tile, row, CONFIG)
        self.stages.send_tile(step, out)
        for done in range(steps):
            along, own = start + done * BLOCK_K, indices
            if self.stages.lhs_transposed:
                indices = self._look_up(tile, along + BLOCK_K, CONFIG)
            if len(self.scales) > 0:
                pipeline = self.stages.pipeline
                pipeline.producer_acquire(step + done)
                block_scales.copy(self.scales, firsts, along, along >= tile.stop, pipeline, step + done)
                ptx.await_copies(pipeline.for_assembly(pipeline.full(step + done)))
            self._load_step(step + done, self.lhs, self.rhs_arrays, (lhs, rhs), (row, tile.column, along), own, CONFIG)
        if len(self.second) > 0:
            for done in range(steps):
                corner = (row, tile.column, start + done * BLOCK_K)
                self._load_step(step + steps + done, self.second[0], self.second[1:], (lhs, rhs), corner, (), CONFIG)
        return step + total

    @gluon.jit
    def load_part(self, step: gl.tensor, tile: WorkTile, span: gl.tuple, CONFIG: gl.constexpr) -> gl.tensor:
        """For stream-K."""
        return self.load_tile(step, tile, span, span[0] > 0, span[1] < self.shares[0].steps, CONFIG)

    @gluon.jit
    def _look_up(self, tile: WorkTile, along: gl.tensor, CONFIG: gl.constexpr) -> gl.tuple:
        """The gathered rows of `rhs`, and of `lhs` for each consumer. Along a ragged K, each step has its own."""
        if self.stages.lhs_transposed:
            of_rhs = indexed.look_up(self.gathers[1], along, tile.stop)
            return of_rhs, indexed.look_up(self.gathers[0], along, tile.stop)
        else:
            indices: gl.tuple = ((),)
            for group in gl.static_range(gl.constexpr(CONFIG.consumers)):
                indices += (indexed.look_up(self.gathers[0], tile.row + group * BOX_ROWS, tile.row_stop),)
            return indices

    @gluon.jit
    def _load_step(
        self,
        step: gl.tensor,
        lhs: tma.tensor_descriptor,
        rhs_arrays: gl.tuple,
        origins: gl.tuple,
        corner: gl.tuple,
        indices: gl.tuple,
        CONFIG: gl.constexpr,
    ) -> None:
        BOXES: gl.constexpr = CONFIG.block_n // BOX_ROWS
        RHS_COUNT: gl.constexpr = len(rhs_arrays)
        pipeline, (row, column, along) = self.stages.pipeline, corner
        pipeline.producer_acquire(step)
        LHS_BYTES: gl.constexpr = CONFIG.consumers * lhs.block_type.nbytes if self.gathers[0] is None else 0
        BYTES: gl.constexpr = LHS_BYTES + (BOXES * rhs_arrays[0].block_type.nbytes if self.gathers[1] is None else 0)
        WARPS: gl.constexpr = self.stages.producer_warps
        barrier = pipeline.producer_expect_tx(step, BYTES) if WARPS == 1 else pipeline.full(step)
        for box in gl.static_range(BOXES):
            across = column + box // RHS_COUNT * BOX_ROWS
            if len(self.up_starts) > 0 and box % RHS_COUNT == 1:
                across += self.up_starts[0]
            at = _corner(rhs_arrays[0], origins[1], along, across, self.stages.rhs_transposed)
            target = pipeline.tile(step).slice(box * BOX_ROWS, BOX_ROWS, 0 if self.stages.rhs_transposed else 1)
            if self.gathers[1] is not None:
                indexed.load_box(self.gathers[1], indices[0], column, box, pipeline.tile(step), box)
            elif CONFIG.is_strip:
                tma.async_load(rhs_arrays[box % RHS_COUNT], at, barrier, target, cache_policy=READ_ONCE)
            elif CONFIG.cluster == 1:
                tma.async_load(rhs_arrays[box % RHS_COUNT], at, barrier, target)
            else:
                is_own = cluster.rank(CONFIG.cluster) == box % CONFIG.cluster
                cluster.load_for_all("hopper_matmul", box % RHS_COUNT, at, barrier, target, CONFIG.cluster, is_own)
        for group in gl.static_range(gl.constexpr(CONFIG.consumers)):
            if self.gathers[0] is None:
                at = _corner(lhs, origins[0], row + group * BOX_ROWS, along, self.stages.lhs_transposed)
                tma.async_load(lhs, at, barrier, pipeline.tile(step, 1 + group).slice(0, CONFIG.lhs_rows, 0))
            elif self.stages.lhs_transposed:
                indexed.load_box(self.gathers[0], indices[1], row, group, pipeline.tile(step, 1 + group), 0)
            else:
                indexed.load_box(self.gathers[0], indices[1 + group], along, 0, pipeline.tile(step, 1 + group), 0)
        if WARPS > 1:
            ptx.await_copies(barrier)
            pipeline.producer_commit(step, BYTES // WARPS)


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
        step = stream_k.load_share(producer, exchanges[0], step, CONFIG)
    producer.stages.send_words(step, (0,))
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
        elif producer.stages.producer_warps > 1:
            tile_index = gl.num_programs(0) + gl.atomic_add(producer.counters[0], 1, sem="relaxed")
        else:
            tile_index = gl.num_programs(0) + atomics.fetch_add(producer.counters[0])
    return step


@gluon.jit
def _load_split(producer: Producer, CONFIG: gl.constexpr) -> gl.tensor:
    """Steps past the end of K load zeros."""
    tile, rank = producer.locate(gl.program_id(0) // CONFIG.cluster_k, CONFIG), cluster.rank(CONFIG.cluster_k)
    steps = gl.cdiv(tile.stop, CONFIG.cluster_k * producer.lhs.block_shape[-1])
    return producer.load_tile(gl.to_tensor(0), tile, (rank * steps, (rank + 1) * steps), False, rank > 0, CONFIG)
