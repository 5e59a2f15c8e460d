"""The forward kernel. One warp plans and loads; each other warpgroup attends for 64 queries of a tile.

A step multiplies the queries by one block of keys, and the previous step's weights by their values. Steps run on
across tiles, so a tile's last product and its output overlap the next tile's first scores.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from jax_hopper.kernels.attention.hopper.operands import Head, Operand
from jax_hopper.kernels.attention.hopper.softmax import Softmax
from jax_hopper.kernels.attention.visibility import Band
from jax_hopper.kernels.hopper import fragments
from jax_hopper.kernels.hopper.ring import Ring, allocate_tiles
from jax_hopper.kernels.hopper.schedule import Schedule, divide
from jax_hopper.kernels.hopper.turns import Turns


@gluon.aggregate
class Tile:
    """The note that comes with a warpgroup's queries. No steps means no tile."""

    batch: gl.tensor
    head: gl.tensor
    row: gl.tensor
    steps: gl.tensor


@gluon.aggregate
class Pipes:
    queries: Ring
    keys: Ring  # Notes: the block's first key, and whether it needs a mask.
    values: Ring  # One step behind the keys.
    groups: gl.constexpr


@gluon.aggregate
class Results:
    output: tma.tensor_descriptor
    staging: gl.shared_memory_descriptor
    log_sums: gl.tensor
    shifts: gl.tensor

    @gluon.jit
    def write_output(self, tile: Tile, GROUP: gl.constexpr, COLUMN: gl.constexpr, output: gl.tensor) -> None:
        if output.shape[1] > self.staging.shape[2]:
            left, right = fragments.halves(output)
            self.write_output(tile, GROUP, COLUMN, left)
            self.write_output(tile, GROUP, COLUMN + left.shape[1], right)
        else:
            staging = self.staging.index(GROUP)
            tma.store_wait(0)
            staging.store(output.to(staging.dtype))
            fence_async_shared()
            tma.async_store(self.output, [tile.batch, tile.head, tile.row, COLUMN], staging)

    @gluon.jit
    def write_statistics(self, tile: Tile, log_sum: gl.tensor, shift: gl.tensor) -> None:
        heads, length = self.output.shape[1], self.output.shape[2]
        rows = tile.row + fragments.rows()
        places = (tile.batch.to(gl.int64) * heads + tile.head) * length + rows
        gl.store(self.log_sums + places, log_sum, mask=(rows < length) & (tile.steps > 0))
        gl.store(self.shifts + places, shift, mask=(rows < length) & (tile.steps > 0))


@gluon.jit
def _load(ring: Ring, item: gl.tensor, source: Head, row: gl.tensor, note: gl.tuple = ()) -> None:
    ring.claim(item, note)
    source.load(row, ring.expect(item), ring.tile(item))


@gluon.jit
def _load_values(values: Ring, step: gl.tensor, source: Head, column: gl.tensor) -> None:
    values.claim(step)
    if step == 0:
        values.publish(step)
    else:
        source.load(column, values.expect(step), values.tile(step))


@gluon.jit
def _plan(pipes: Pipes, query: Operand, key: Operand, value: Operand, band: Band, schedule: Schedule) -> None:
    GROUPS: gl.constexpr = pipes.groups
    ROWS: gl.constexpr = GROUPS * fragments.ROWS
    KEYS: gl.constexpr = key.descriptor.block_shape[2]
    step = gl.to_tensor(0)
    item = gl.to_tensor(0)
    column = gl.to_tensor(0)
    values = Head(value.descriptor, step, step)
    ticket = schedule.first()
    while schedule.holds(ticket):
        problem, rank = schedule.locate(ticket)
        batch, head = divide(problem, query.descriptor.shape[1])
        row = (schedule.length - 1 - rank) * ROWS
        first, steps = band.blocks(row, ROWS, KEYS)
        queries, keys, next_values = query.at(batch, head), key.at(batch, head), value.at(batch, head)
        for done in range(steps):
            next_column = (first + steps - 1 - done) * KEYS
            _load(pipes.keys, step, keys, next_column, (next_column, ~band.sees_all(row, ROWS, next_column, KEYS)))
            _load_values(pipes.values, step, values, column)
            if done == 0:
                for group in gl.static_range(GROUPS):
                    own_row = row + group * fragments.ROWS
                    _load(pipes.queries, item + group, queries, own_row, (batch, head, own_row, steps))
            values, column = next_values, next_column
            step += 1
        item += GROUPS
        ticket = schedule.next()
    # A last step, on whatever the slots hold, carries the last tile's final product.
    pipes.keys.claim(step, (0, 0))
    pipes.keys.publish(step)
    _load_values(pipes.values, step, values, column)
    for group in gl.static_range(GROUPS):
        pipes.queries.claim(item + group, (0, 0, 0, 0))
        pipes.queries.publish(item + group)


@gluon.jit
def _step(
    pipes: Pipes,
    turns: Turns,
    band: Band,
    tile: Tile,
    item: gl.tensor,
    step: gl.tensor,
    is_last: gl.tensor,
    accumulates: gl.tensor,
    softmax: Softmax,
    weights: gl.tensor,
    output: gl.tensor,
    FIRST: gl.constexpr,
) -> tuple[Softmax, gl.tensor, gl.tensor]:
    keys = pipes.keys.tile(step)
    pipes.keys.wait(step)
    column, needs_mask = pipes.keys.note(step, 0), pipes.keys.note(step, 1)
    turns.wait()
    scores = warpgroup_mma(
        pipes.queries.lasting_tile(item, step),
        keys.permute((1, 0)),
        fragments.zeros(keys.shape[0]),
        use_acc=False,
        is_async=True,
    )
    pipes.values.wait(step)
    values = pipes.values.tile(step)
    left = fragments.as_left_operand(weights, values)
    output = warpgroup_mma(left, values, output, use_acc=accumulates, is_async=True)
    turns.pass_on()
    scores = warpgroup_mma_wait(1, deps=[scores])
    pipes.keys.release(step)
    pipes.queries.release(item, is_last)
    if needs_mask:
        scores = band.hide(scores, tile.row, column)
    softmax, next_weights, decayed, decay = softmax.absorb(scores, FIRST)
    output, left = warpgroup_mma_wait(0, deps=[output, left])
    pipes.values.release(step)
    weights = fragments.pack(next_weights, keys.dtype)
    if not FIRST:
        if decayed:
            output *= fragments.along_rows(decay, output)
    return softmax, weights, output


@gluon.jit
def _attend(pipes: Pipes, results: Results, band: Band, scale: gl.tensor, turns: Turns) -> None:
    KEYS: gl.constexpr = pipes.values.buffers[0].shape[1]
    SIZE: gl.constexpr = pipes.values.buffers[0].shape[2]
    step = gl.to_tensor(0)
    item = gl.to_tensor(turns.group)
    tile = Tile(step, step, step, step)
    normaliser = gl.zeros([fragments.ROWS], gl.float32, fragments.PER_ROW)
    weights = fragments.pack(fragments.zeros(KEYS), results.staging.dtype)
    output = fragments.zeros(SIZE)
    turns.open()
    while (step == 0) | (tile.steps > 0):
        finished_tile = tile
        queries = pipes.queries
        queries.wait(item)
        tile = Tile(queries.note(item, 0), queries.note(item, 1), queries.note(item, 2), queries.note(item, 3))
        softmax, weights, output = _step(
            pipes,
            turns,
            band,
            tile,
            item,
            step,
            tile.steps == 1,
            finished_tile.steps > 1,
            Softmax.start(scale),
            weights,
            output,
            True,
        )
        if step > 0:
            results.write_output(finished_tile, turns.group, 0, output * fragments.along_rows(normaliser, output))
        step += 1
        for done in range(1, tile.steps):
            softmax, weights, output = _step(
                pipes, turns, band, tile, item, step, done == tile.steps - 1, done > 1, softmax, weights, output, False
            )
            step += 1
        normaliser, log_sum = softmax.finish()
        results.write_statistics(tile, log_sum, softmax.shift())
        item += turns.groups
    turns.close()
    tma.store_wait(0)


@gluon.jit
def attention_forward(
    query: gl.tuple,
    key: gl.tuple,
    value: gl.tuple,
    output: tma.tensor_descriptor,
    band: gl.tuple,
    scale: gl.tuple,
    schedule: gl.tuple,
    log_sums: gl.tensor,
    shifts: gl.tensor,
    TILES: gl.constexpr,
) -> None:
    GROUPS: gl.constexpr = TILES.groups
    DTYPE: gl.constexpr = output.dtype
    SIZE: gl.constexpr = query[0].block_shape[3]
    pipes = Pipes(
        Ring.over((allocate_tiles(DTYPE, GROUPS * TILES.query_stages, fragments.ROWS, SIZE),), 4),
        Ring.over((allocate_tiles(DTYPE, TILES.key_stages, TILES.keys, SIZE),), 4 * GROUPS),
        Ring.over((allocate_tiles(DTYPE, TILES.key_stages, TILES.keys, SIZE),), 4 * GROUPS),
        GROUPS,
    )
    results = Results(output, allocate_tiles(DTYPE, GROUPS, fragments.ROWS, output.block_shape[3]), log_sums, shifts)
    visible = Band(*band)
    planned = (pipes, Operand(*query), Operand(*key), Operand(*value), visible, Schedule(*schedule))
    if GROUPS == 2:
        gl.warp_specialize(
            [
                (_attend, (pipes, results, visible, scale[0], Turns(0, 2))),
                (_attend, (pipes, results, visible, scale[0], Turns(1, 2))),
                (_plan, planned),
            ],
            [4, 1],
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_attend, (pipes, results, visible, scale[0], Turns(0, 3))),
                (_attend, (pipes, results, visible, scale[0], Turns(1, 3))),
                (_attend, (pipes, results, visible, scale[0], Turns(2, 3))),
                (_plan, planned),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
