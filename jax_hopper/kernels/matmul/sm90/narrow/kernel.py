"""The kernel, and its producer. It is persistent, and each CTA takes every so many tiles."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from jax_hopper.kernels.matmul import tile_scheduler
from jax_hopper.kernels.matmul.epilogue import Epilogue
from jax_hopper.kernels.matmul.sm90 import descriptors
from jax_hopper.kernels.matmul.sm90.narrow import entries
from jax_hopper.kernels.matmul.sm90.narrow.consumer import Consumer, consume, steps_of
from jax_hopper.kernels.matmul.sm90.narrow.widening import Format
from jax_hopper.kernels.matmul.tile_scheduler import Schedule
from jax_hopper.kernels.sm90.pipeline import Pipeline
from jax_hopper.kernels.sm90.tiles import READ_ONCE, allocate_tiles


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
    for column in gl.static_range(0, gl.constexpr(tile.shape[1]), BOX):
        at = descriptors.coordinates(source, origin, corner[0], corner[1] + column)
        tma.async_load(
            source, at, barrier, tile.slice(column, BOX, 1), cache_policy=READ_ONCE if IS_READ_ONCE else None
        )


@gluon.jit
def _produce(
    consumer: Consumer, rhs: tma.tensor_descriptor, lhs: tma.tensor_descriptor, stacks: gl.tuple, CONFIG: gl.constexpr
) -> None:
    PER_BYTE: gl.constexpr = 8 // consumer.format.bits
    BYTES: gl.constexpr = (CONFIG.block_n // PER_BYTE + 2 * CONFIG.block_m) * CONFIG.block_k
    pipeline, step = consumer.pipeline, gl.to_tensor(0)
    for index in range(gl.program_id(0), consumer.schedule.tiles, gl.num_programs(0)):
        tile = tile_scheduler.locate(consumer.schedule, index, CONFIG.block_m, CONFIG.block_n)
        if tile.row < tile.row_stop:
            of_lhs = descriptors.origin(lhs, stacks[0], tile.batch, 0, 0)
            of_rhs = descriptors.origin(rhs, stacks[1], tile.batch, tile.group, 0)
            columns = tile.column + gl.arange(0, CONFIG.block_n, gl.BlockedLayout([1], [32], [1], [0]))
            firsts = [entries.origin(own, tile, columns) for own in consumer.blocks]
            pipeline.producer_acquire(step, tile)
            for done in range(steps_of(tile, CONFIG)):
                along = tile.start + done * CONFIG.block_k
                pipeline.producer_acquire(step)
                barrier = pipeline.producer_expect_tx(step, BYTES)
                corner = (tile.column, along // PER_BYTE) if consumer.transposed else (along, tile.column // PER_BYTE)
                _load_boxes(rhs, of_rhs, corner, barrier, pipeline.tile(step), CONFIG.reads_once)
                _load_boxes(lhs, of_lhs, (tile.row, along), barrier, pipeline.tile(step, 1), False)
                for at in gl.static_range(2):
                    entries.prefetch(consumer.blocks[at], firsts[at], along, CONFIG.block_k)
                step += 1
    # A tile of no rows is the end.
    pipeline.producer_acquire(step, (0, 0, 0, 0, 0))
    pipeline.producer_commit(step)


@gluon.jit
def hopper_narrow_matmul(
    rhs: tma.tensor_descriptor,
    lhs: tma.tensor_descriptor,
    stacks: gl.tuple,
    blocks: gl.tuple,
    format: Format,
    schedule: Schedule,
    epilogue_params: Epilogue,
    chunks: gl.tensor,
    result: gl.tensor,
    preactivation: gl.tensor,
    TRANSPOSED: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """`rhs` describes the weights as bytes."""
    ROWS: gl.constexpr = rhs.block_shape[-2]
    buffers = (
        allocate_tiles(gl.uint8, CONFIG.stages, ROWS, CONFIG.block_n * CONFIG.block_k * format.bits // 8 // ROWS),
        allocate_tiles(lhs.dtype, CONFIG.stages, CONFIG.block_m, CONFIG.block_k),
    )
    results = (result,) if preactivation is None else (result, preactivation)
    pipeline = Pipeline.over(buffers, 4 * CONFIG.consumers)
    own = Consumer(pipeline, blocks, format, epilogue_params, results, schedule, gl.to_tensor(chunks), TRANSPOSED)
    if CONFIG.consumers == 2:
        gl.warp_specialize(
            [(consume, (own, 0, CONFIG)), (consume, (own, 1, CONFIG)), (_produce, (own, rhs, lhs, stacks, CONFIG))],
            [4, 1],
            [224, 56],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (own, 0, CONFIG)),
                (consume, (own, 1, CONFIG)),
                (consume, (own, 2, CONFIG)),
                (consume, (own, 3, CONFIG)),
                (_produce, (own, rhs, lhs, stacks, CONFIG)),
            ],
            [4, 4, 4, 1],
            [104, 104, 104, 64],
        )
