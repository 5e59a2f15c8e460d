"""The forward kernel. One warp plans and loads; each other warpgroup attends for 64 queries of a tile.

A step multiplies the queries by one block of keys, and the previous step's weights by their values. Steps run on
across tiles, so a tile's last product and its output overlap the next tile's first scores.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma, warpgroup_mma_wait

from jax_hopper.kernels.attention import scoring, visibility
from jax_hopper.kernels.attention.hopper import promotion
from jax_hopper.kernels.attention.hopper.clearing import Rows
from jax_hopper.kernels.attention.hopper.operands import Head, Operand, tile_bytes
from jax_hopper.kernels.attention.hopper.outputs import Results, Tile
from jax_hopper.kernels.attention.hopper.scores import hide, start_product
from jax_hopper.kernels.attention.hopper.softmax import Softmax
from jax_hopper.kernels.attention.positions import look_up
from jax_hopper.kernels.attention.scoring import Scoring
from jax_hopper.kernels.attention.visibility import Visibility
from jax_hopper.kernels.hopper import fragments, ptx, row_sums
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


@gluon.jit
def _load(ring: Ring, item: gl.tensor, source: Head, row: gl.tensor, note: gl.tuple = ()) -> None:
    ring.claim(item, note)
    source.load(row, ring.expect(item, tile_bytes(source.operand)), ring.tile(item))


@gluon.jit
def _load_values(ring: Ring, item: gl.tensor, source: Head, rows: Rows) -> None:
    ring.claim(item)
    source.load(rows.first, ring.expect(item, tile_bytes(source.operand), rows.are_mixed()), ring.tile(item))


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
    step, item = gl.to_tensor(0), gl.to_tensor(0)
    values, rows = Head(value, step, step, step), Rows(step, step, value.padding is not None)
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
            column, is_edge = visibility.visit(padded, cursor, steps - 1 - done, tile, ROWS, KEYS)
            _load(pipes.keys, step, keys, column, (column, is_edge))
            if step == 0:
                _skip(pipes.values, step)
            else:
                _load_values(pipes.values, step, values, rows)
            next_rows = Rows.at(value.padding, batch, column, view.columns, is_edge, KEYS)
            rows.clear(pipes.values, step, 1)
            if done == 0:
                for group in gl.static_range(pipes.groups):
                    row = tile * ROWS + group * fragments.ROWS - spare
                    row = gl.where(row < 0, view.rows, row)  # Past the end, nothing is read or written.
                    _load(pipes.queries, item + group, queries, row, (batch, head, row, steps) + sink)
            values, rows = next_values, next_rows
            step += 1
        item += pipes.groups
        ticket = schedule.next()
    # One more step carries the last tile's last product.
    _skip(pipes.keys, step, (0, 0))
    _load_values(pipes.values, step, values, rows)
    rows.clear(pipes.values, step, 1)
    for group in gl.static_range(pipes.groups):
        _skip(pipes.queries, item + group, (0, 0, 0, 0))


@aggregate
class Attender:
    pipes: Pipes
    turns: Turns
    view: gl.tuple
    rule: gl.tuple
    for_remainder: gl.tuple  # The constants of `row_sums` and the totals of `promotion`, or nothing.

    @gluon.jit
    def step(
        self, tile: Tile, item: gl.tensor, step: gl.tensor, place: gl.tuple, state: gl.tuple, FIRST: gl.constexpr
    ) -> tuple[Softmax, gl.tensor, gl.tuple]:
        """`state` is the softmax, the weights that wait for their values, and the sums without those.

        The sums are the output and, for its remainder, the `row_sums` of the weights.
        """
        pipes = self.pipes
        has_begun, is_last = place
        softmax, weights, sums = state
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
        if len(self.for_remainder) == 0:
            left = fragments.as_left_operand(weights, values)
            started = (warpgroup_mma(left, values, sums[0], use_acc=has_begun, is_async=True),)
        else:
            left = weights
            started = row_sums.start_product(left, values, self.for_remainder[0], sums[0], sums[1], has_begun)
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
            softmax, next_weights = softmax.drop(next_weights, survives)

        sums = warpgroup_mma_wait(0, deps=started + (left,))[:-1]
        pipes.values.release(step)
        weights = fragments.pack(next_weights, values.dtype)
        if not FIRST:
            if decayed:
                sums = [part * fragments.along_rows(decay, part) for part in sums]
        return softmax, weights, sums

    @gluon.jit
    def run(
        self, tile: Tile, item: gl.tensor, first_step: gl.tensor, start: gl.tensor, stop: gl.tensor, state: gl.tuple
    ) -> gl.tuple:
        """Takes the tile's steps from `start` to `stop`, and begins the sums afresh."""
        softmax, weights, sums = state
        for done in range(start, stop):
            place = (done > start, done == tile.steps - 1)
            softmax, weights, sums = self.step(tile, item, first_step + done, place, (softmax, weights, sums), False)
        return softmax, weights, sums

    @gluon.jit
    def run_with_promotion(self, tile: Tile, item: gl.tensor, first_step: gl.tensor, state: gl.tuple) -> gl.tuple:
        STEPS: gl.constexpr = promotion.KEYS // self.pipes.keys.buffers[0].shape[1]
        softmax, weights, sums = state
        for start in range(1, tile.steps, STEPS):
            reference, stop = softmax.reference, gl.minimum(start + STEPS, tile.steps)
            softmax, weights, sums = self.run(tile, item, first_step, start, stop, (softmax, weights, sums))
            warpgroup = gl.program_id(0) * self.turns.groups + self.turns.group + ptx.opaque_zero(start)
            if start > 1:
                sums = promotion.with_totals(self.for_remainder[1], warpgroup, sums, softmax.decay_since(reference))
            if stop < tile.steps:
                promotion.store(self.for_remainder[1], warpgroup, sums)
        return softmax, weights, sums


@gluon.jit
def _attend(attender: Attender, results: Results) -> None:
    queries, turns = attender.pipes.queries, attender.turns
    VALUES: gl.constexpr = attender.pipes.values.buffers[0].shape
    step, item = gl.to_tensor(0), gl.to_tensor(turns.group)
    tile = Tile(step, step, step, step)
    normaliser = gl.zeros([fragments.ROWS], gl.float32, fragments.PER_ROW)
    unmultiplied = normaliser
    GAINS: gl.constexpr = attender.rule.dropout is not None
    gain = attender.rule.dropout.gain if GAINS else 1.0
    weights = fragments.pack(fragments.zeros(VALUES[1]), results.staging.dtype)
    sums: gl.tuple = (fragments.zeros(VALUES[2]),)
    if len(attender.for_remainder) > 0:
        sums += (fragments.zeros(row_sums.COLUMNS),)
    turns.open()
    while (step == 0) | (tile.steps > 0):
        finished = tile
        queries.wait(item)
        tile = Tile(queries.note(item, 0), queries.note(item, 1), queries.note(item, 2), queries.note(item, 3))
        sink = float("-inf") if attender.rule.sinks is None else queries.note(item, 4).to(gl.float32, bitcast=True)
        state = (Softmax.start(attender.rule.exponent_unit, sink), weights, sums)
        softmax, weights, sums = attender.step(tile, item, step, (finished.steps > 1, tile.steps == 1), state, True)
        if step > 0:
            results.write_output(finished, turns.group, sums, normaliser, unmultiplied, gain)
        if len(attender.for_remainder) == 0:
            softmax, weights, sums = attender.run(tile, item, step, 1, tile.steps, (softmax, weights, sums))
        else:
            softmax, weights, sums = attender.run_with_promotion(tile, item, step, (softmax, weights, sums))
        step += gl.maximum(tile.steps, 1)
        normaliser, log_sum = softmax.finish()
        if GAINS or attender.rule.sinks is not None:
            unmultiplied = gl.sum(softmax.unmultiplied, 1)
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
    totals: gl.tensor,
    output: tma.tensor_descriptor,
    remainder: tma.tensor_descriptor,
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
    arrays: gl.tuple = (output,)
    for_remainder: gl.tuple = ()
    if remainder is not None:
        arrays = (output, remainder)
        for_remainder = (row_sums.allocate_constants(DTYPE, TILES.value_width), totals)
    results = Results(arrays, allocate_tiles(DTYPE, GROUPS, fragments.ROWS, output.block_shape[3]), log_sums, shifts)
    first = (Attender(pipes, Turns(0, GROUPS), view, rule, for_remainder), results)
    second = (Attender(pipes, Turns(1, GROUPS), view, rule, for_remainder), results)
    order = Schedule(*schedule)
    if GROUPS == 2:
        gl.warp_specialize(
            [(_attend, first), (_attend, second), (_plan, (pipes, query, key, value, view, rule, order))],
            [4, 1],
            [232, 40],
        )
    else:
        third = (Attender(pipes, Turns(2, GROUPS), view, rule, for_remainder), results)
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
