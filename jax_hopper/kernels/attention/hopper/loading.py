"""The warp of the backward kernel that takes tiles of keys, and loads the blocks of queries that see each.

A block's queries, output gradient and sums stay in L2 only if all its tiles come to it at about the same time. A tile
that serves several heads would drift away from its shorter neighbours a little more with each head. So where they all
end at one block, as under causality, they go backwards from it, and take all the heads at each block.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from jax_hopper.kernels.attention import visibility
from jax_hopper.kernels.attention.hopper import pipes as at
from jax_hopper.kernels.attention.hopper.clearing import Rows
from jax_hopper.kernels.attention.hopper.operands import Head, Operand, tile_bytes
from jax_hopper.kernels.attention.hopper.pipes import Pipes
from jax_hopper.kernels.attention.statistics import Statistics
from jax_hopper.kernels.attention.visibility import Visibility
from jax_hopper.kernels.hopper.schedule import Schedule
from jax_hopper.kernels.strided import divide


@gluon.jit
def _last_query(view: Visibility, batch: gl.tensor, head: gl.tensor, tile: gl.tensor, TILES: gl.constexpr) -> gl.tensor:
    """The first of the tile's last block."""
    cursor, blocks = visibility.plan(view, batch, head, tile, TILES.keys, TILES.queries)
    return visibility.visit(view, cursor, blocks - 1, tile, TILES.keys, TILES.queries)[0]


@gluon.jit
def _ends_with_next(
    view: Visibility, batch: gl.tensor, head: gl.tensor, tile: gl.tensor, TILES: gl.constexpr
) -> gl.tensor:
    following = gl.minimum(tile + 1, (view.rows - 1) // TILES.keys)
    return _last_query(view, batch, head, tile, TILES) == _last_query(view, batch, head, following, TILES)


@gluon.jit
def load(
    pipes: Pipes,
    query: Operand,
    key: Operand,
    value: Operand,
    output_grad: Operand,
    statistics: Statistics,
    view: Visibility,
    schedule: Schedule,
    heads: gl.tensor,
    TILES: gl.constexpr,
) -> None:
    """The value has the key's padding, and the output's gradient the query's."""
    KEYS: gl.constexpr = TILES.keys
    QUERIES: gl.constexpr = TILES.queries
    STEP_BYTES: gl.constexpr = tile_bytes(query) + tile_bytes(output_grad) + 3 * 4 * QUERIES
    share = divide(statistics.heads, heads)[0]
    any_shift = gl.load(schedule.counter + 1) != 0
    step, item = gl.to_tensor(0), gl.to_tensor(0)
    ticket = schedule.take()
    while schedule.holds(ticket):
        problem, tile = schedule.locate(ticket)
        batch, head = divide(problem, heads)
        steps = 0
        for query_head in range(head * share, (head + 1) * share):
            steps += visibility.plan(view, batch, query_head, tile, KEYS, QUERIES)[1]
        keys, values = Head.of(key, batch, head), Head.of(value, batch, head)
        key_rows = Rows.at(key.padding, batch, tile * KEYS, view.rows, True, KEYS)
        pipes.tiles.claim(item, (steps, batch, head, tile * KEYS, problem))
        barrier = pipes.tiles.expect(item, tile_bytes(key) + tile_bytes(value), key_rows.are_mixed())
        keys.load(key_rows.first, barrier, pipes.tiles.tile(item, at.KEYS))
        values.load(key_rows.first, barrier, pipes.tiles.tile(item, at.VALUES))
        key_rows.clear(pipes.tiles, item, 2)
        # Keys past the end read as zeros, whose weights could overflow.
        always_careful = any_shift | ((tile + 1) * KEYS > view.rows)
        goes_backwards, heads_together = gl.to_tensor(False), gl.to_tensor(1)
        if share > 1:
            goes_backwards = _ends_with_next(view, batch, head * share, tile, TILES)
            heads_see_alike = True if view.lists is None else view.lists.head_stride == 0
            if goes_backwards & heads_see_alike & (steps <= TILES.most_steps_together):
                heads_together = share
        for first_head in range(head * share, (head + 1) * share, heads_together):
            cursor, blocks = visibility.plan(view, batch, first_head, tile, KEYS, QUERIES)
            for done in range(blocks):
                block = blocks - 1 - done if goes_backwards else done
                column, is_edge = visibility.visit(view, cursor, block, tile, KEYS, QUERIES)
                rows = Rows.at(query.padding, batch, column, view.columns, is_edge, QUERIES)
                for query_head in range(first_head, first_head + heads_together):
                    queries, output_grads = Head.of(query, batch, query_head), Head.of(output_grad, batch, query_head)
                    place = (batch * statistics.heads + query_head) * statistics.padded_length + column
                    pipes.steps.claim(step, (place, column, query_head, always_careful | is_edge))
                    barrier = pipes.steps.expect(step, STEP_BYTES, rows.are_mixed())
                    queries.load(rows.first, barrier, pipes.steps.tile(step, at.QUERIES))
                    output_grads.load(rows.first, barrier, pipes.steps.tile(step, at.OUTPUT_GRADS))
                    for index in gl.static_range(3):
                        tma.async_load(statistics[index], [place], barrier, pipes.steps.tile(step, at.OFFSETS + index))
                    rows.clear(pipes.steps, step, 2)
                    step += 1
        item += 1
        ticket = schedule.take()
    pipes.tiles.claim(item, (0,))
    pipes.tiles.publish(item)
