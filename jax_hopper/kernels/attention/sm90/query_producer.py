"""The producer of the tangent and diagonal kernels. It holds a tile of queries, and streams their keys and values.

Each operand is a tuple of arrays of one shape, which share their stages.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jax_hopper.kernels.attention import block_mask, distances
from jax_hopper.kernels.attention.block_mask import BlockMask
from jax_hopper.kernels.attention.sm90 import vectors
from jax_hopper.kernels.attention.sm90.operands import TmaOperand, fill_stage, pipeline_of
from jax_hopper.kernels.attention.sm90.vectors import Staged, Vectors
from jax_hopper.kernels.attention.sm90.zero_fill import PaddedRows
from jax_hopper.kernels.common.strided import divide
from jax_hopper.kernels.sm90 import fragments
from jax_hopper.kernels.sm90.aggregate import aggregate
from jax_hopper.kernels.sm90.pipeline import Pipeline
from jax_hopper.kernels.sm90.tile_scheduler import TileScheduler


class Operands(NamedTuple):
    query: tuple[TmaOperand, ...]
    key: tuple[TmaOperand, ...]
    value: tuple[TmaOperand, ...]
    by_query: Vectors
    by_key: Vectors


@aggregate
class QueryPipelines:
    queries: Pipeline  # A stage for each consumer. Metadata: the steps, none at the end; the batch, head and row.
    keys: Pipeline  # Metadata: the block's first key, and whether the block is partial.
    values: Pipeline
    by_query: Staged  # In the stages of the queries.
    by_key: Staged  # In those of the values, which are held longer than the keys.

    @gluon.jit
    def allocate(operands: Operands, CONFIG: gl.constexpr) -> "QueryPipelines":
        CONSUMERS: gl.constexpr = CONFIG.consumers
        return QueryPipelines(
            pipeline_of(operands.query, CONSUMERS, CONFIG.key_width, 4),
            pipeline_of(operands.key, CONFIG.kv_stages, CONFIG.key_width, 4 * CONSUMERS),
            pipeline_of(operands.value, CONFIG.kv_stages, CONFIG.value_width, 4 * CONSUMERS),
            Staged.allocate(operands.by_query, CONSUMERS),
            Staged.allocate(operands.by_key, CONFIG.kv_stages),
        )


@gluon.jit
def producer(
    pipelines: QueryPipelines, operands: Operands, mask: BlockMask, scheduler: TileScheduler, CONFIG: gl.constexpr
) -> None:
    BLOCK_M: gl.constexpr = CONFIG.block_m
    BLOCK_N: gl.constexpr = CONFIG.block_n
    queries, keys, values = pipelines.queries, pipelines.keys, pipelines.values
    step, work = gl.to_tensor(0), gl.to_tensor(0)
    tile_index = scheduler.first()
    while scheduler.is_valid(tile_index):
        batch_head, rank = scheduler.locate(tile_index)
        batch, head = divide(batch_head, operands.query[0].descriptor.shape[1])
        tile = scheduler.tiles_per_head - 1 - rank
        cursor, steps = block_mask.block_range(mask, batch, head, tile, BLOCK_M, BLOCK_N)
        for done in range(steps):
            # Nearest keys first: they tend to have the most weight, and so give the best centre.
            column, is_partial = block_mask.block_at(mask, cursor, steps - 1 - done, tile, BLOCK_M, BLOCK_N)
            rows = PaddedRows.at(operands.value[0].padding, batch, column, mask.columns, is_partial, BLOCK_N)
            keys.producer_acquire(step, (column, is_partial))
            fill_stage(keys, step, operands.key, (batch, head, column))
            values.producer_acquire(step)
            BY_KEY: gl.constexpr = vectors.stage_bytes(operands.by_key)
            barrier = fill_stage(values, step, operands.value, (batch, head, rows.first), BY_KEY, rows.are_mixed())
            by_key: gl.tuple = (batch, batch_head, column)
            if vectors.has_distances(operands.by_key.names):
                by_key += (distances.least_entry(mask.rows, (tile + 1) * BLOCK_M, column),)
            pipelines.by_key.at(values.stage(step)).load(operands.by_key, by_key, barrier)
            rows.fill(values, step, len(operands.value))
            if done == 0:
                for consumer in gl.static_range(gl.constexpr(CONFIG.consumers)):
                    index, row = work + consumer, tile * BLOCK_M + consumer * fragments.ROWS
                    queries.producer_acquire(index, (steps, batch, head, row))
                    place = (batch, head, row)
                    barrier = fill_stage(queries, index, operands.query, place, vectors.stage_bytes(operands.by_query))
                    pipelines.by_query.at(consumer).load(operands.by_query, (batch, batch_head, row), barrier)
            step += 1
        work += CONFIG.consumers
        tile_index = scheduler.next()
    for consumer in gl.static_range(gl.constexpr(CONFIG.consumers)):
        queries.producer_acquire(work + consumer, (0,))
        queries.producer_commit(work + consumer)
