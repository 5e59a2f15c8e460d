"""The backward kernel's producer. It takes tiles of keys, and loads the blocks of queries that see each.

A block's Q, dO and dQ accumulator stay in L2 only if all its tiles come to it at about the same time. A tile that
serves a GQA group would drift away from its shorter neighbours a little more with each head. So where they all end at
one block, as under causality, they go backwards from it, and take all the heads at each block. A window loses by that.

With `orders_dq` every tile goes backwards, since it must come to a block after the tiles of earlier keys.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jax_hopper.kernels.attention import block_mask, distances, score
from jax_hopper.kernels.attention.block_mask import BlockMask
from jax_hopper.kernels.attention.score import ScoreFunction
from jax_hopper.kernels.attention.sm90 import backward_pipelines as at
from jax_hopper.kernels.attention.sm90 import scores, vectors
from jax_hopper.kernels.attention.sm90.backward_pipelines import BackwardPipelines
from jax_hopper.kernels.attention.sm90.operands import Head, TmaOperand, tile_bytes
from jax_hopper.kernels.attention.sm90.vectors import Vectors
from jax_hopper.kernels.attention.sm90.zero_fill import PaddedRows
from jax_hopper.kernels.common.strided import divide
from jax_hopper.kernels.sm90.tile_scheduler import TileScheduler


class Operands(NamedTuple):
    """The value has the key's padding, and the output's gradient the query's."""

    query: TmaOperand
    key: TmaOperand
    value: TmaOperand
    output_grad: TmaOperand
    by_query: Vectors  # With the statistics.
    by_key: Vectors
    query_heads: int
    heads: int  # Of dK and dV. Each sums equally many query heads.


@gluon.jit
def _last_query(mask: BlockMask, batch: gl.tensor, head: gl.tensor, tile: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
    """The first of the tile's last block."""
    cursor, blocks = block_mask.block_range(mask, batch, head, tile, CONFIG.tile[1], CONFIG.block_m)
    return block_mask.block_at(mask, cursor, blocks - 1, tile, CONFIG.tile[1], CONFIG.block_m)[0]


@gluon.jit
def _ends_with_next(
    mask: BlockMask, batch: gl.tensor, head: gl.tensor, tile: gl.tensor, CONFIG: gl.constexpr
) -> gl.tensor:
    following = gl.minimum(tile + 1, (mask.rows - 1) // CONFIG.tile[1])
    return _last_query(mask, batch, head, tile, CONFIG) == _last_query(mask, batch, head, following, CONFIG)


@gluon.jit
def _fetch(pipelines: BackwardPipelines, scheduler: TileScheduler, work: gl.tensor) -> gl.tensor:
    return pipelines.from_first(at.TILES, work, scheduler.fetch() if pipelines.rank() == 0 else 0)


@gluon.jit
def _load_step(
    pipelines: BackwardPipelines,
    step: gl.tensor,
    operands: Operands,
    place: gl.tuple,
    rows: PaddedRows,
    metadata: gl.tuple,
) -> None:
    qdo = pipelines.qdo
    batch, head, first_query, first_key = place
    VECTORS: gl.constexpr = vectors.stage_bytes(operands.by_query) + vectors.stage_bytes(operands.by_key)
    BYTES: gl.constexpr = tile_bytes(operands.query) + tile_bytes(operands.output_grad) + VECTORS
    queries, output_grads = Head.of(operands.query, batch, head), Head.of(operands.output_grad, batch, head)
    qdo.producer_acquire(step, metadata)
    barrier = qdo.producer_expect_tx(step, BYTES, rows.are_mixed())
    queries.load(rows.first, barrier, qdo.tile(step, at.QUERIES))
    output_grads.load(rows.first, barrier, qdo.tile(step, at.OUTPUT_GRADS))
    batch_head = batch * operands.query_heads + head
    pipelines.by_query.at(qdo.stage(step)).load(operands.by_query, (batch, batch_head, first_query), barrier)
    by_key: gl.tuple = (batch, batch_head, first_key)
    if vectors.has_distances(operands.by_key.names):
        length = operands.query.descriptor.shape[2]
        by_key += (distances.least_entry(length, first_query + operands.query.rows, first_key),)
    pipelines.by_key.at(qdo.stage(step)).load(operands.by_key, by_key, barrier)
    rows.fill(qdo, step, 2)


@gluon.jit
def producer(
    pipelines: BackwardPipelines,
    operands: Operands,
    mask: BlockMask,
    score_fn: ScoreFunction,
    scheduler: TileScheduler,
    CONFIG: gl.constexpr,
) -> None:
    BLOCK_N: gl.constexpr = CONFIG.tile[1]
    BLOCK_M: gl.constexpr = CONFIG.block_m
    group = divide(operands.query_heads, operands.heads)[0]
    step, work = gl.to_tensor(0), gl.to_tensor(0)
    pipelines.join()
    tile_index = _fetch(pipelines, scheduler, work)
    while scheduler.is_valid(tile_index):
        batch_head, tile = scheduler.locate(tile_index)
        batch, head = divide(batch_head, operands.heads)
        scale = gl.to_tensor(score.scale_of(score_fn, batch))
        # Counted ahead, so that the consumers' loop needs no look at each step's metadata to know its end.
        steps, is_slow = 0, scores.cannot_defer(score_fn, scale)
        for query_head in range(head * group, (head + 1) * group):
            steps += block_mask.block_range(mask, batch, query_head, tile, BLOCK_N, BLOCK_M)[1]
            is_slow |= gl.load(scheduler.counter + 1 + batch * operands.query_heads + query_head) != 0
        keys, values = Head.of(operands.key, batch, head), Head.of(operands.value, batch, head)
        first_key = tile * BLOCK_N + pipelines.rank() * CONFIG.block_n
        has_keys = first_key < mask.rows
        key_rows = PaddedRows.at(operands.key.padding, batch, first_key, mask.rows, has_keys, CONFIG.block_n)
        pipelines.kv.producer_acquire(work, (steps, batch, head, scale.to(gl.int32, bitcast=True), first_key))
        BYTES: gl.constexpr = tile_bytes(operands.key) + tile_bytes(operands.value)
        barrier = pipelines.kv.producer_expect_tx(work, BYTES, key_rows.are_mixed())
        keys.load(key_rows.first, barrier, pipelines.kv.tile(work, at.KEYS))
        values.load(key_rows.first, barrier, pipelines.kv.tile(work, at.VALUES))
        key_rows.fill(pipelines.kv, work, 2)
        goes_backwards, heads_together = gl.to_tensor(CONFIG.orders_dq), gl.to_tensor(1)
        if group > 1:
            if _ends_with_next(mask, batch, head * group, tile, CONFIG):
                goes_backwards = True
                heads_see_alike = True if mask.lists is None else mask.lists.head_stride == 0
                if heads_see_alike & (CONFIG.orders_dq | (steps <= CONFIG.most_steps_together)):
                    heads_together = group
        for first_head in range(head * group, (head + 1) * group, heads_together):
            cursor, blocks = block_mask.visible_range(mask, batch, first_head, tile, BLOCK_N, BLOCK_M)
            for done in range(gl.maximum(blocks, 1)):
                block = gl.maximum(blocks - 1 - done, 0) if goes_backwards else done
                column, needs_mask = block_mask.block_at(mask, cursor, block, tile, BLOCK_N, BLOCK_M)
                rows = PaddedRows.at(operands.query.padding, batch, column, mask.columns, needs_mask, BLOCK_M)
                # Keys past the end read as zeros, whose weights could overflow.
                needs_mask |= first_key + CONFIG.block_n > mask.rows
                for query_head in range(first_head, first_head + heads_together):
                    metadata = (column, blocks == 0, query_head, needs_mask, is_slow)
                    _load_step(pipelines, step, operands, (batch, query_head, column, first_key), rows, metadata)
                    step += 1
        work += 1
        tile_index = _fetch(pipelines, scheduler, work)
    pipelines.kv.producer_acquire(work, (0,))
    pipelines.kv.producer_commit(work)
    pipelines.join()
