"""The backward kernel: one pass, five products.

A block owns a tile of keys, and steps through every block of queries, of every head, that sees it. One warp plans and
loads. Two warpgroups recompute the transposed weights and keep the tile's key and value gradients in registers. A third
multiplies their score gradients by the keys, and adds the result to the query gradient in global memory.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from jax_hopper.kernels.attention.hopper.operands import Dense, Operand
from jax_hopper.kernels.attention.visibility import Band
from jax_hopper.kernels.hopper import fragments
from jax_hopper.kernels.hopper.ring import Ring, allocate_tiles
from jax_hopper.kernels.hopper.schedule import Schedule, divide

# The buffers of the three rings.
_KEYS, _VALUES = gl.constexpr(0), gl.constexpr(1)
_QUERIES, _OUTPUT_GRADS, _OFFSETS, _SHIFTS, _DELTAS = (gl.constexpr(buffer) for buffer in range(5))
_SCORE_GRADS, _WEIGHTS = gl.constexpr(0), gl.constexpr(1)


@gluon.aggregate
class Pipes:
    tiles: Ring  # Notes: the number of steps, or 0 at the end; the batch; the head; the first key.
    steps: Ring  # Notes: the first query; whether the block needs care; its place among all padded queries.
    grads: Ring  # Note: that place.


@gluon.jit
def _plan(
    pipes: Pipes,
    operands: gl.tuple,
    statistics: gl.tuple,
    band: Band,
    schedule: Schedule,
    heads: gl.tensor,
    any_shift: gl.tensor,
) -> None:
    query, key, value, output_grad = operands
    KEYS: gl.constexpr = key.descriptor.block_shape[2]
    QUERIES: gl.constexpr = query.descriptor.block_shape[2]
    query_heads = query.descriptor.shape[1]
    heads_per_tile = divide(query_heads, heads)[0]
    padded_length = gl.cdiv(band.columns, QUERIES) * QUERIES
    shifted = gl.load(any_shift) != 0
    step = gl.to_tensor(0)
    item = gl.to_tensor(0)
    ticket = schedule.first()
    while schedule.holds(ticket):
        problem, rank = schedule.locate(ticket)
        batch, head = divide(problem, heads)
        row = rank * KEYS
        first, blocks = band.blocks(row, KEYS, QUERIES)
        keys, values = key.at(batch, head), value.at(batch, head)
        pipes.tiles.claim(item, (blocks * heads_per_tile, batch, head, row))
        barrier = pipes.tiles.expect(item)
        keys.load(row, barrier, pipes.tiles.tile(item, _KEYS))
        values.load(row, barrier, pipes.tiles.tile(item, _VALUES))
        # Keys past the end read as zeros, whose weights could overflow.
        always_careful = shifted | (row + KEYS > band.rows)
        for query_head in range(head * heads_per_tile, (head + 1) * heads_per_tile):
            queries, output_grads = query.at(batch, query_head), output_grad.at(batch, query_head)
            for block in range(first, first + blocks):
                column = block * QUERIES
                place = (batch * query_heads + query_head) * padded_length + column
                pipes.steps.claim(step, (column, always_careful | ~band.sees_all(row, KEYS, column, QUERIES), place))
                barrier = pipes.steps.expect(step)
                queries.load(column, barrier, pipes.steps.tile(step, _QUERIES))
                output_grads.load(column, barrier, pipes.steps.tile(step, _OUTPUT_GRADS))
                for index in gl.static_range(3):
                    tma.async_load(statistics[index], [place], barrier, pipes.steps.tile(step, _OFFSETS + index))
                step += 1
        item += 1
        ticket = schedule.next()
    pipes.tiles.claim(item, (0,))
    pipes.tiles.publish(item)


@gluon.aggregate
class Share:
    """What falls to one of the two warpgroups.

    With 128 keys, each takes half of them, and multiplies its weights straight from registers. With 64, because a
    wide head leaves no registers for more, each scores half of the queries and accumulates half of the columns.
    """

    group: gl.constexpr
    splits_keys: gl.constexpr

    @gluon.jit
    def _half(
        self, tile: gl.shared_memory_descriptor, AXIS: gl.constexpr, SPLIT: gl.constexpr
    ) -> gl.shared_memory_descriptor:
        if SPLIT:
            return tile.slice(self.group * tile.shape[AXIS] // 2, tile.shape[AXIS] // 2, AXIS)
        else:
            return tile

    @gluon.jit
    def keys(self, tile: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
        return self._half(tile, 0, self.splits_keys)

    @gluon.jit
    def queries(self, tile: gl.shared_memory_descriptor, AXIS: gl.constexpr = 0) -> gl.shared_memory_descriptor:
        return self._half(tile, AXIS, not self.splits_keys)

    @gluon.jit
    def columns(self, tile: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
        return self._half(tile, 1, not self.splits_keys)


@gluon.jit
def _per_query(pipes: Pipes, share: Share, step: gl.tensor, BUFFER: gl.constexpr, like: gl.tensor) -> gl.tensor:
    return share.queries(pipes.steps.tile(step, BUFFER)).load(gl.SliceLayout(0, like.type.layout))[None, :]


@gluon.jit
def _against_queries(pipes: Pipes, share: Share, step: gl.tensor, BUFFER: gl.constexpr, left: gl.tensor) -> gl.tensor:
    right = share.queries(pipes.steps.tile(step, BUFFER))
    return warpgroup_mma(left, right.permute((1, 0)), fragments.zeros(right.shape[0]), use_acc=False, is_async=True)


@gluon.jit
def _weights(
    pipes: Pipes,
    share: Share,
    band: Band,
    scale: gl.tensor,
    step: gl.tensor,
    row: gl.tensor,
    needs_care: gl.tensor,
    scores: gl.tensor,
) -> gl.tensor:
    if needs_care:
        column = pipes.steps.note(step, 0) + (0 if share.splits_keys else share.group * scores.shape[1])
        scores = band.hide(scores - _per_query(pipes, share, step, _SHIFTS, scores), row, column)
    return gl.exp2(gl.fma(scores, scale, -_per_query(pipes, share, step, _OFFSETS, scores)))


@gluon.jit
def _accumulate(
    pipes: Pipes, share: Share, band: Band, scales: gl.tuple, key_grads: Dense, value_grads: Dense, TILES: gl.constexpr
) -> None:
    DTYPE: gl.constexpr = pipes.tiles.buffers[_KEYS].dtype
    COLUMNS: gl.constexpr = key_grads.size if share.splits_keys else key_grads.size // 2
    exponent_scale, scale = scales
    key_grad, value_grad = fragments.zeros(COLUMNS), fragments.zeros(COLUMNS)
    step = gl.to_tensor(0)
    item = gl.to_tensor(0)
    pipes.tiles.wait(item)
    steps = pipes.tiles.note(item, 0)
    while steps > 0:
        row = pipes.tiles.note(item, 3) + (share.group * fragments.ROWS if share.splits_keys else 0)
        if TILES.keys_in_registers:
            keys = share.keys(pipes.tiles.tile(item, _KEYS)).load(gl.DotOperandLayout(0, fragments.layout(64), 2))
            values = share.keys(pipes.tiles.tile(item, _VALUES)).load(gl.DotOperandLayout(0, fragments.layout(64), 2))
        gl.assume(steps > 0)
        for done in range(steps):
            queries = share.columns(pipes.steps.tile(step, _QUERIES))
            output_grads = share.columns(pipes.steps.tile(step, _OUTPUT_GRADS))
            if not TILES.keys_in_registers:
                keys = share.keys(pipes.tiles.lasting_tile(item, step, _KEYS))
                values = share.keys(pipes.tiles.lasting_tile(item, step, _VALUES))
            pipes.steps.wait(step)
            needs_care = pipes.steps.note(step, 1)
            scores = _against_queries(pipes, share, step, _QUERIES, keys)
            if not TILES.eager:
                scores = warpgroup_mma_wait(0, deps=[scores])
                weights = fragments.pack(
                    _weights(pipes, share, band, exponent_scale, step, row, needs_care, scores), DTYPE
                )
                left_weights = fragments.as_left_operand(weights, output_grads)
                weight_grads = _against_queries(pipes, share, step, _OUTPUT_GRADS, values)
                value_sum = warpgroup_mma(left_weights, output_grads, value_grad, use_acc=done > 0, is_async=True)
                weight_grads = warpgroup_mma_wait(1, deps=[weight_grads])
                score_grads = fragments.pack(
                    fragments.widen(weights, DTYPE) * (weight_grads - _per_query(pipes, share, step, _DELTAS, scores)),
                    DTYPE,
                )
            else:
                weight_grads = _against_queries(pipes, share, step, _OUTPUT_GRADS, values)
                scores = warpgroup_mma_wait(1, deps=[scores])
                weights = _weights(pipes, share, band, exponent_scale, step, row, needs_care, scores)
                weight_grads = warpgroup_mma_wait(0, deps=[weight_grads])
                score_grads = fragments.pack(
                    weights * (weight_grads - _per_query(pipes, share, step, _DELTAS, scores)), DTYPE
                )
                weights = fragments.pack(weights, DTYPE)
                if share.splits_keys:
                    left_weights = fragments.as_left_operand(weights, output_grads)
                    value_sum = warpgroup_mma(left_weights, output_grads, value_grad, use_acc=done > 0, is_async=True)
            if share.splits_keys:
                left_grads = fragments.as_left_operand(score_grads, queries)
                key_sum = warpgroup_mma(left_grads, queries, key_grad, use_acc=done > 0, is_async=True)
            pipes.grads.claim(step, (pipes.steps.note(step, 2),) if share.group == 0 else ())
            share.queries(share.keys(pipes.grads.tile(step, _SCORE_GRADS)), 1).store(
                fragments.unpack(score_grads, DTYPE)
            )
            if not share.splits_keys:
                share.queries(pipes.grads.tile(step, _WEIGHTS), 1).store(fragments.unpack(weights, DTYPE))
            fence_async_shared()
            pipes.grads.publish(step)
            if share.splits_keys:
                value_grad, key_grad, left_weights, left_grads = warpgroup_mma_wait(
                    0, deps=[value_sum, key_sum, left_weights, left_grads]
                )
            else:
                pipes.grads.wait(step)
                value_sum = warpgroup_mma(
                    pipes.grads.tile(step, _WEIGHTS), output_grads, value_grad, use_acc=done > 0, is_async=True
                )
                key_sum = warpgroup_mma(
                    pipes.grads.tile(step, _SCORE_GRADS), queries, key_grad, use_acc=done > 0, is_async=True
                )
                value_grad, key_grad = warpgroup_mma_wait(0, deps=[value_sum, key_sum])
                pipes.grads.release(step)
            pipes.steps.release(step)
            step += 1
        batch, head = pipes.tiles.note(item, 1), pipes.tiles.note(item, 2)
        pipes.tiles.release(item)
        COLUMN: gl.constexpr = 0 if share.splits_keys else share.group * COLUMNS
        value_grads.store(batch, row, head, COLUMN, value_grad)
        key_grads.store(batch, row, head, COLUMN, key_grad * scale)
        item += 1
        pipes.tiles.wait(item)
        steps = pipes.tiles.note(item, 0)


@gluon.jit
def _add_query_grads(pipes: Pipes, sums: gl.tensor) -> None:
    COLUMNS: gl.constexpr = 64
    SIZE: gl.constexpr = pipes.tiles.buffers[_KEYS].shape[2]
    QUERIES: gl.constexpr = pipes.grads.buffers[_SCORE_GRADS].shape[2]
    ROWS: gl.constexpr = fragments.ROWS
    step = gl.to_tensor(0)
    item = gl.to_tensor(0)
    pipes.tiles.wait(item)
    steps = pipes.tiles.note(item, 0)
    while steps > 0:
        for done in range(steps):
            pipes.grads.wait(step)
            first = sums + pipes.grads.note(step, 0).to(gl.int64) * SIZE
            for row in gl.static_range(0, QUERIES, ROWS):
                for column in gl.static_range(0, SIZE, COLUMNS):
                    if row + column > 0:
                        pipes.grads.wait(step)
                    part = warpgroup_mma(
                        pipes.grads.tile(step, _SCORE_GRADS).slice(row, ROWS, 1).permute((1, 0)),
                        pipes.tiles.lasting_tile(item, step, _KEYS).slice(column, COLUMNS, 1),
                        fragments.zeros(COLUMNS),
                        use_acc=False,
                    )
                    if row + ROWS == QUERIES and column + COLUMNS == SIZE:
                        pipes.grads.release(step)
                        pipes.tiles.release(item, done == steps - 1)
                    places = row * SIZE + column * ROWS + gl.arange(0, ROWS * COLUMNS, fragments.THREAD_ORDER)
                    gl.atomic_add(first + places, fragments.in_thread_order(part), sem="relaxed")
            step += 1
        item += 1
        pipes.tiles.wait(item)
        steps = pipes.tiles.note(item, 0)


@gluon.jit
def attention_backward(
    query: gl.tuple,
    key: gl.tuple,
    value: gl.tuple,
    output_grad: gl.tuple,
    statistics: gl.tuple,
    band: gl.tuple,
    scales: gl.tuple,
    schedule: gl.tuple,
    heads: gl.tuple,
    query_sums: gl.tensor,
    key_grad: gl.tensor,
    value_grad: gl.tensor,
    TILES: gl.constexpr,
) -> None:
    DTYPE: gl.constexpr = query[0].dtype
    SIZE: gl.constexpr = query[0].block_shape[3]
    SPLITS_KEYS: gl.constexpr = TILES.keys > fragments.ROWS
    tiles = ()
    steps = ()
    grads = ()
    for _ in gl.static_range(2):
        tiles += (allocate_tiles(DTYPE, TILES.key_stages, TILES.keys, SIZE),)
        steps += (allocate_tiles(DTYPE, TILES.query_stages, TILES.queries, SIZE),)
    for _ in gl.static_range(3):
        steps += (gl.allocate_shared_memory(gl.float32, [TILES.query_stages, TILES.queries], statistics[0].layout),)
    for _ in gl.static_range(1 if SPLITS_KEYS else 2):
        grads += (allocate_tiles(DTYPE, TILES.grad_stages, TILES.keys, TILES.queries),)
    pipes = Pipes(Ring.over(tiles, 12), Ring.over(steps, 8), Ring.over(grads, 4 if SPLITS_KEYS else 12, 8))
    visible = Band(*band).transposed()
    key_grads, value_grads = (
        Dense(key_grad, visible.rows, heads[0], SIZE),
        Dense(value_grad, visible.rows, heads[0], SIZE),
    )
    operands = (Operand(*query), Operand(*key), Operand(*value), Operand(*output_grad))
    gl.warp_specialize(
        [
            (_accumulate, (pipes, Share(0, SPLITS_KEYS), visible, scales, key_grads, value_grads, TILES)),
            (_accumulate, (pipes, Share(1, SPLITS_KEYS), visible, scales, key_grads, value_grads, TILES)),
            (_add_query_grads, (pipes, query_sums)),
            (_plan, (pipes, operands, statistics, visible, Schedule(*schedule), heads[0], schedule[0] + 1)),
        ],
        [4, 4, 1],
        TILES.worker_registers,
    )
