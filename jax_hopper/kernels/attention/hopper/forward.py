"""The forward kernel. One warp plans and loads; each other warpgroup attends for 64 queries of a tile.

A step multiplies the queries by one block of keys, and the previous step's weights by their values. Steps run on
across tiles, so a tile's last product and its output overlap the next tile's first scores.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from jax_hopper.kernels.attention import scoring, visibility
from jax_hopper.kernels.attention.hopper.operands import Head, Operand, tile_bytes
from jax_hopper.kernels.attention.hopper.scores import hide, start_product
from jax_hopper.kernels.attention.hopper.softmax import Softmax
from jax_hopper.kernels.attention.positions import look_up
from jax_hopper.kernels.attention.scoring import Scoring
from jax_hopper.kernels.attention.visibility import Visibility
from jax_hopper.kernels.hopper import fragments
from jax_hopper.kernels.hopper.aggregate import aggregate
from jax_hopper.kernels.hopper.ring import Ring, allocate_tiles
from jax_hopper.kernels.hopper.schedule import Schedule
from jax_hopper.kernels.hopper.turns import Turns
from jax_hopper.kernels.strided import divide


@aggregate
class Pipes:
    queries: Ring  # A slot for each warpgroup. Notes: a `Tile`, and the bits of its sink.
    keys: Ring  # Notes: the block's first key, and whether it is an edge.
    values: Ring  # One step behind the keys.
    groups: gl.constexpr
    size: gl.constexpr  # Of a query or key, which may not fill its tile.


@aggregate
class Tile:
    """A warpgroup's share of one. No steps means no tile."""

    batch: gl.tensor
    head: gl.tensor
    row: gl.tensor
    steps: gl.tensor


@aggregate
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
        exists = (rows < length) & (tile.steps > 0)
        gl.store(self.log_sums + places, log_sum, exists)
        gl.store(self.shifts + places, shift, exists)


@gluon.jit
def _load(ring: Ring, item: gl.tensor, source: Head, row: gl.tensor, note: gl.tuple = ()) -> None:
    ring.claim(item, note)
    source.load(row, ring.expect(item, tile_bytes(source.operand)), ring.tile(item))


@gluon.jit
def _skip(ring: Ring, item: gl.tensor, note: gl.tuple = ()) -> None:
    """Publishes a slot as it is, for a product whose result is not used."""
    ring.claim(item, note)
    ring.publish(item)


@gluon.jit
def _padded_in_front(view: Visibility, ROWS: gl.constexpr, KEYS: gl.constexpr) -> tuple[Visibility, gl.tensor]:
    """Moves warpgroups that have no queries from the last tile to the first, which causality makes the shortest.

    Also gives the number of their rows. Lists are made for unmoved tiles, and square tiles would gain only an edge.
    """
    if view.lists is None and ROWS != KEYS:
        spare = (ROWS - 1 - (view.rows - 1) % ROWS) // fragments.ROWS * fragments.ROWS
        band = (view.rows + spare, view.columns, view.behind + spare, view.ahead - spare)
        return Visibility(*band, None, None, None, None, None), spare
    else:
        return view, 0


@gluon.jit
def _plan(
    pipes: Pipes, query: Operand, key: Operand, value: Operand, view: Visibility, rule: Scoring, schedule: Schedule
) -> None:
    ROWS: gl.constexpr = pipes.groups * fragments.ROWS
    KEYS: gl.constexpr = key.rows
    step, item, column = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    values = Head(value, step, step, step)
    padded, spare = _padded_in_front(view, ROWS, KEYS)
    ticket = schedule.first()
    while schedule.holds(ticket):
        problem, rank = schedule.locate(ticket)
        batch, head = divide(problem, query.descriptor.shape[1])
        tile = schedule.length - 1 - rank
        cursor, steps = visibility.plan(padded, batch, head, tile, ROWS, KEYS)
        queries, keys, next_values = Head.of(query, batch, head), Head.of(key, batch, head), Head.of(value, batch, head)
        sink = () if rule.sinks is None else (look_up(rule.sinks, batch, head).to(gl.int32, bitcast=True),)
        for done in range(steps):
            # Nearest keys first: they tend to score highest, which spares later rescaling.
            next_column, is_edge = visibility.visit(padded, cursor, steps - 1 - done, tile, ROWS, KEYS)
            _load(pipes.keys, step, keys, next_column, (next_column, is_edge))
            if step == 0:
                _skip(pipes.values, step)
            else:
                _load(pipes.values, step, values, column)
            if done == 0:
                for group in gl.static_range(pipes.groups):
                    row = tile * ROWS + group * fragments.ROWS - spare
                    row = gl.where(row < 0, view.rows, row)  # Past the end, nothing is read or written.
                    _load(pipes.queries, item + group, queries, row, (batch, head, row, steps) + sink)
            values, column = next_values, next_column
            step += 1
        item += pipes.groups
        ticket = schedule.next()
    # One more step carries the last tile's last product.
    _skip(pipes.keys, step, (0, 0))
    _load(pipes.values, step, values, column)
    for group in gl.static_range(pipes.groups):
        _skip(pipes.queries, item + group, (0, 0, 0, 0))


@aggregate
class Attender:
    pipes: Pipes
    turns: Turns
    view: gl.tuple
    rule: gl.tuple

    @gluon.jit
    def step(
        self, tile: Tile, item: gl.tensor, step: gl.tensor, place: gl.tuple, state: gl.tuple, FIRST: gl.constexpr
    ) -> tuple[Softmax, gl.tensor, gl.tensor]:
        """`state` is the softmax, the weights that wait for their values, and the output without those."""
        pipes = self.pipes
        output_has_begun, is_last = place
        softmax, weights, output = state
        keys, values = pipes.keys.tile(step), pipes.values.tile(step)
        pipes.keys.wait(step)
        column, is_edge = pipes.keys.note(step, 0), pipes.keys.note(step, 1)
        bias = 0.0
        if self.rule.bias is not None or self.rule.dropout is not None:
            rows, columns = fragments.coordinates(tile.row, column, keys.shape[0])
            bias = scoring.load_bias(self.rule, tile.batch, tile.head, rows, columns)

        self.turns.wait()
        products = start_product(pipes.queries.lasting_tile(item, step), keys, pipes.size)
        pipes.values.wait(step)
        left = fragments.as_left_operand(weights, values)
        output = warpgroup_mma(left, values, output, use_acc=output_has_begun, is_async=True)
        self.turns.pass_on()

        products = warpgroup_mma_wait(1, deps=[products])
        pipes.keys.release(step)
        pipes.queries.release(item, is_last)
        scores = scoring.scores(self.rule, tile.batch, products, bias)[0]
        if is_edge:
            scores = hide(self.view, tile.batch, tile.head, tile.row, column, scores)
        softmax, next_weights, decayed, decay = softmax.absorb(scores, FIRST)
        if self.rule.dropout is not None:
            survives = scoring.survives(self.rule.dropout, tile.batch, tile.head, rows, columns)
            next_weights = gl.where(survives, next_weights, 0.0)

        output, left = warpgroup_mma_wait(0, deps=[output, left])
        pipes.values.release(step)
        weights = fragments.pack(next_weights, values.dtype)
        if not FIRST:
            if decayed:
                output *= fragments.along_rows(decay, output)
        return softmax, weights, output


@gluon.jit
def _attend(attender: Attender, results: Results) -> None:
    queries, turns = attender.pipes.queries, attender.turns
    VALUES: gl.constexpr = attender.pipes.values.buffers[0].shape
    step, item = gl.to_tensor(0), gl.to_tensor(turns.group)
    tile = Tile(step, step, step, step)
    normaliser = gl.zeros([fragments.ROWS], gl.float32, fragments.PER_ROW)
    weights = fragments.pack(fragments.zeros(VALUES[1]), results.staging.dtype)
    output = fragments.zeros(VALUES[2])
    turns.open()
    while (step == 0) | (tile.steps > 0):
        finished = tile
        queries.wait(item)
        tile = Tile(queries.note(item, 0), queries.note(item, 1), queries.note(item, 2), queries.note(item, 3))
        sink = float("-inf") if attender.rule.sinks is None else queries.note(item, 4).to(gl.float32, bitcast=True)
        state = (Softmax.start(attender.rule.exponent_unit, sink), weights, output)
        softmax, weights, output = attender.step(tile, item, step, (finished.steps > 1, tile.steps == 1), state, True)
        if step > 0:
            results.write_output(finished, turns.group, 0, output * fragments.along_rows(normaliser, output))
        step += 1
        for done in range(1, tile.steps):
            place = (done > 1, done == tile.steps - 1)
            softmax, weights, output = attender.step(tile, item, step, place, (softmax, weights, output), False)
            step += 1
        normaliser, log_sum = softmax.finish()
        if attender.rule.dropout is not None:
            normaliser *= attender.rule.dropout.gain
        results.write_statistics(tile, log_sum, softmax.shift())
        item += turns.groups
    turns.close()
    tma.store_wait(0)


@gluon.jit
def hopper_attention_forward(
    query: Operand,
    key: Operand,
    value: Operand,
    view: Visibility,
    rule: Scoring,
    schedule: gl.tuple,
    log_sums: gl.tensor,
    shifts: gl.tensor,
    output: tma.tensor_descriptor,
    TILES: gl.constexpr,
) -> None:
    GROUPS: gl.constexpr = TILES.groups
    DTYPE: gl.constexpr = output.dtype
    pipes = Pipes(
        Ring.over((allocate_tiles(DTYPE, GROUPS * TILES.query_stages, fragments.ROWS, TILES.key_width),), 4),
        Ring.over((allocate_tiles(DTYPE, TILES.key_stages, TILES.keys, TILES.key_width),), 4 * GROUPS),
        Ring.over((allocate_tiles(DTYPE, TILES.key_stages, TILES.keys, TILES.value_width),), 4 * GROUPS),
        GROUPS,
        query.size,
    )
    results = Results(output, allocate_tiles(DTYPE, GROUPS, fragments.ROWS, output.block_shape[3]), log_sums, shifts)
    first = (Attender(pipes, Turns(0, GROUPS), view, rule), results)
    second = (Attender(pipes, Turns(1, GROUPS), view, rule), results)
    order = Schedule(*schedule)
    if GROUPS == 2:
        gl.warp_specialize(
            [(_attend, first), (_attend, second), (_plan, (pipes, query, key, value, view, rule, order))],
            [4, 1],
            [232, 40],
        )
    else:
        third = (Attender(pipes, Turns(2, GROUPS), view, rule), results)
        gl.warp_specialize(
            [
                (_attend, first),
                (_attend, second),
                (_attend, third),
                (_plan, (pipes, query, key, value, view, rule, order)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
