"""The backward kernel's producer. It takes tiles of keys, and loads the blocks of queries that see each.

A block's Q, dO and dQ accumulator stay in L2 only if all its tiles come to it at about the same time. A tile that
serves a GQA group would drift away from its shorter neighbours a little more with each head. So where they all end at
one block, as under causality, they go backwards from it, and take all the heads at each block. A window loses by that.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from jax_hopper.kernels.attention import block_mask
from jax_hopper.kernels.attention.block_mask import BlockMask
from jax_hopper.kernels.attention.preprocess import Statistics
from jax_hopper.kernels.attention.sm90 import backward_pipelines as at
from jax_hopper.kernels.attention.sm90.backward_pipelines import BackwardPipelines
from jax_hopper.kernels.attention.sm90.operands import Head, TmaOperand, tile_bytes
from jax_hopper.kernels.attention.sm90.zero_fill import PaddedRows
from jax_hopper.kernels.common.strided import divide
from jax_hopper.kernels.sm90.tile_scheduler import TileScheduler


@gluon.jit
def _last_query(mask: BlockMask, batch: gl.tensor, head: gl.tensor, tile: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
    """The first of the tile's last block."""
    cursor, blocks = block_mask.block_range(mask, batch, head, tile, CONFIG.block_n, CONFIG.block_m)
    return block_mask.block_at(mask, cursor, blocks - 1, tile, CONFIG.block_n, CONFIG.block_m)[0]


@gluon.jit
def _ends_with_next(
    mask: BlockMask, batch: gl.tensor, head: gl.tensor, tile: gl.tensor, CONFIG: gl.constexpr
) -> gl.tensor:
    following = gl.minimum(tile + 1, (mask.rows - 1) // CONFIG.block_n)
    return _last_query(mask, batch, head, tile, CONFIG) == _last_query(mask, batch, head, following, CONFIG)


@gluon.jit
def producer(
    pipelines: BackwardPipelines,
    query: TmaOperand,
    key: TmaOperand,
    value: TmaOperand,
    output_grad: TmaOperand,
    statistics: Statistics,
    mask: BlockMask,
    scheduler: TileScheduler,
    heads: gl.tensor,
    CONFIG: gl.constexpr,
) -> None:
    """The value has the key's padding, and the output's gradient the query's."""
    BLOCK_N: gl.constexpr = CONFIG.block_n
    BLOCK_M: gl.constexpr = CONFIG.block_m
    STEP_BYTES: gl.constexpr = tile_bytes(query) + tile_bytes(output_grad) + 3 * 4 * BLOCK_M
    group = divide(statistics.heads, heads)[0]
    any_shift = gl.load(scheduler.counter + 1) != 0
    step, work = gl.to_tensor(0), gl.to_tensor(0)
    tile_index = scheduler.fetch()
    while scheduler.is_valid(tile_index):
        batch_head, tile = scheduler.locate(tile_index)
        batch, head = divide(batch_head, heads)
        # Counted ahead, so that the consumers' loop needs no look at each step's metadata to know its end.
        steps = 0
        for query_head in range(head * group, (head + 1) * group):
            steps += block_mask.block_range(mask, batch, query_head, tile, BLOCK_N, BLOCK_M)[1]
        keys, values = Head.of(key, batch, head), Head.of(value, batch, head)
        key_rows = PaddedRows.at(key.padding, batch, tile * BLOCK_N, mask.rows, True, BLOCK_N)
        pipelines.kv.producer_acquire(work, (steps, batch, head, tile * BLOCK_N, batch_head))
        barrier = pipelines.kv.producer_expect_tx(work, tile_bytes(key) + tile_bytes(value), key_rows.are_mixed())
        keys.load(key_rows.first, barrier, pipelines.kv.tile(work, at.KEYS))
        values.load(key_rows.first, barrier, pipelines.kv.tile(work, at.VALUES))
        key_rows.fill(pipelines.kv, work, 2)
        # Keys past the end read as zeros, whose weights could overflow.
        always_masked = any_shift | ((tile + 1) * BLOCK_N > mask.rows)
        goes_backwards, heads_together = gl.to_tensor(False), gl.to_tensor(1)
        if group > 1:
            goes_backwards = _ends_with_next(mask, batch, head * group, tile, CONFIG)
            heads_see_alike = True if mask.lists is None else mask.lists.head_stride == 0
            if goes_backwards & heads_see_alike & (steps <= CONFIG.most_steps_together):
                heads_together = group
        for first_head in range(head * group, (head + 1) * group, heads_together):
            cursor, blocks = block_mask.block_range(mask, batch, first_head, tile, BLOCK_N, BLOCK_M)
            for done in range(blocks):
                block = blocks - 1 - done if goes_backwards else done
                column, is_partial = block_mask.block_at(mask, cursor, block, tile, BLOCK_N, BLOCK_M)
                rows = PaddedRows.at(query.padding, batch, column, mask.columns, is_partial, BLOCK_M)
                for query_head in range(first_head, first_head + heads_together):
                    queries, output_grads = Head.of(query, batch, query_head), Head.of(output_grad, batch, query_head)
                    stats_row = (batch * statistics.heads + query_head) * statistics.padded_length + column
                    pipelines.qdo.producer_acquire(step, (stats_row, column, query_head, always_masked | is_partial))
                    barrier = pipelines.qdo.producer_expect_tx(step, STEP_BYTES, rows.are_mixed())
                    queries.load(rows.first, barrier, pipelines.qdo.tile(step, at.QUERIES))
                    output_grads.load(rows.first, barrier, pipelines.qdo.tile(step, at.OUTPUT_GRADS))
                    for index in gl.static_range(3):
                        buffer = pipelines.qdo.tile(step, at.OFFSETS + index)
                        tma.async_load(statistics[index], [stats_row], barrier, buffer)
                    rows.fill(pipelines.qdo, step, 2)
                    step += 1
        work += 1
        tile_index = scheduler.fetch()
    pipelines.kv.producer_acquire(work, (0,))
    pipelines.kv.producer_commit(work)
