"""The backward kernel: one pass, five products. `tiles.backward` says which head sizes share them among two.

A block owns a tile of keys, and steps through every block of queries, of every head, that sees it. One warp plans and
loads. Two warpgroups recompute the transposed weights and keep the tile's key and value gradients in registers. A third
multiplies their gradient of the products by the keys, and adds the result to the query gradient.
Three more warps may clear and round its sums, as `query_sums` describes.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from jax_hopper.kernels.attention import scoring
from jax_hopper.kernels.attention.hopper import loading, query_sums
from jax_hopper.kernels.attention.hopper import pipes as at
from jax_hopper.kernels.attention.hopper.operands import Dense, Operand
from jax_hopper.kernels.attention.hopper.pipes import Pipes
from jax_hopper.kernels.attention.hopper.query_sums import Queries, Sums
from jax_hopper.kernels.attention.hopper.scores import hide, product_count, start_product
from jax_hopper.kernels.attention.scoring import Scoring
from jax_hopper.kernels.attention.statistics import Statistics
from jax_hopper.kernels.attention.visibility import Visibility
from jax_hopper.kernels.hopper import fragments
from jax_hopper.kernels.hopper.aggregate import aggregate
from jax_hopper.kernels.hopper.schedule import Schedule
from jax_hopper.kernels.hopper.turns import Turns


@gluon.jit
def _start_sums(
    packed: gl.tensor, right: gl.shared_memory_descriptor, parts: gl.tuple, has_begun: gl.tensor
) -> tuple[gl.tuple, gl.tuple]:
    """Starts adding a product to a sum's parts. Returns them, and the operands to keep alive until they are done."""
    started: gl.tuple = ()
    lefts: gl.tuple = ()
    for part in gl.static_range(len(parts)):
        columns = right.slice(part * parts[0].shape[1], parts[part].shape[1], 1)
        left = fragments.as_left_operand(packed, columns)
        started += (warpgroup_mma(left, columns, parts[part], use_acc=has_begun, is_async=True),)
        lefts += (left,)
    return started, lefts


@aggregate
class Accumulator:
    """One of the two warpgroups that hold the key and value gradients.

    With 128 keys, each takes half of them, and multiplies its weights straight from registers. With 64, because a
    wide head leaves no registers for more, each scores half of the queries and accumulates half of the columns.
    """

    pipes: Pipes
    view: gl.tuple
    rule: gl.tuple
    grads: gl.tuple  # Pointers to the value's and the key's.
    heads: gl.tensor
    tiles: gl.constexpr
    group: gl.constexpr

    @gluon.jit
    def _half(
        self, tile: gl.shared_memory_descriptor, AXIS: gl.constexpr, IS_KEYS: gl.constexpr
    ) -> gl.shared_memory_descriptor:
        """This warpgroup's part of an axis, which is all of it unless that kind of axis is the one that is split."""
        if self.tiles.splits_keys == IS_KEYS:
            return tile.slice(self.group * tile.shape[AXIS] // 2, tile.shape[AXIS] // 2, AXIS)
        else:
            return tile

    @gluon.jit
    def _own_queries(self, step: gl.tensor, BUFFER: gl.constexpr) -> gl.shared_memory_descriptor:
        return self._half(self.pipes.steps.tile(step, BUFFER), 0, False)

    @gluon.jit
    def _per_query(self, step: gl.tensor, BUFFER: gl.constexpr, like: gl.tensor) -> gl.tensor:
        return self._own_queries(step, BUFFER).load(gl.SliceLayout(0, like.type.layout))[None, :]

    @gluon.jit
    def _corner(self, item: gl.tensor, step: gl.tensor) -> tuple[gl.tensor, gl.tensor, gl.tensor, gl.tensor]:
        """The batch, query head, first key and first query. Reading them anew is cheaper than keeping registers."""
        row, column = self.pipes.tiles.note(item, at.FIRST_KEY), self.pipes.steps.note(step, at.FIRST_QUERY)
        if self.tiles.splits_keys:
            row += self.group * fragments.ROWS
        else:
            column += self.group * self.tiles.queries // 2
        return self.pipes.tiles.note(item, at.BATCH), self.pipes.steps.note(step, at.QUERY_HEAD), row, column

    @gluon.jit
    def _weigh(
        self, item: gl.tensor, step: gl.tensor, keys: gl.shared_memory_descriptor, values: gl.shared_memory_descriptor
    ) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
        """The weights after dropout; what multiplies their gradient's excess, negated where dropped; that gradient.

        The last is only started, and only if the tiles are `eager`.
        """
        queries = self._own_queries(step, at.QUERIES)
        needs_care = self.pipes.steps.note(step, at.NEEDS_CARE)
        products = start_product(keys, queries, self.tiles.key_size)
        weight_grads = ()
        if self.tiles.eager:
            weight_grads = start_product(values, self._own_queries(step, at.OUTPUT_GRADS), self.tiles.value_size)
        batch, bias = 0, 0.0
        if self.rule.traced_scale is not None or self.rule.bias is not None or self.rule.dropout is not None:
            batch, head, row, column = self._corner(item, step)
            rows, columns = fragments.coordinates(row, column, queries.shape[0])
            bias = scoring.load_bias(self.rule, batch, head, columns, rows)
        products = warpgroup_mma_wait(product_count(self.tiles.value_size) * self.tiles.eager, deps=[products])
        scores, slope = scoring.scores(self.rule, batch, products, bias)
        if needs_care:
            scores = hide(self.view, *self._corner(item, step), scores - self._per_query(step, at.SHIFTS, scores))
        if self.tiles.takes_turns:
            Turns(self.group, 2).wait()
        weights = gl.exp2(gl.fma(scores, self.rule.exponent_unit, -self._per_query(step, at.OFFSETS, scores)))
        factors = weights if self.rule.softcap is None else weights * slope
        if self.rule.dropout is not None:
            survives = scoring.survives(self.rule.dropout, batch, head, columns, rows)
            weights, factors = gl.where(survives, weights, 0.0), gl.where(survives, factors, -factors)
        return weights, factors, weight_grads

    @gluon.jit
    def _product_grads(self, step: gl.tensor, factors: gl.tensor, weight_grads: gl.tensor) -> gl.tensor:
        if self.rule.dropout is not None:
            factors, weight_grads = gl.abs(factors), gl.where(factors > 0, weight_grads * self.rule.dropout.gain, 0.0)
        return factors * (weight_grads - self._per_query(step, at.DELTAS, factors))

    @gluon.jit
    def _share(self, step: gl.tensor, packed: gl.tuple) -> None:
        grads = self.pipes.grads
        grads.claim(step, (self.pipes.steps.note(step, at.PLACE),) if self.group == 0 else ())
        for buffer in gl.static_range(len(packed)):
            own = self._half(self._half(grads.tile(step, buffer), 0, True), 1, False)
            own.store(fragments.unpack(packed[buffer], own.dtype))
        fence_async_shared()
        grads.publish(step)

    @gluon.jit
    def step(self, item: gl.tensor, step: gl.tensor, sums: gl.tuple, has_begun: gl.tensor) -> gl.tuple:
        """`sums` are the value's gradient and the key's, each in parts. One that this pass does not make has none."""
        pipes = self.pipes
        keys = self._half(pipes.tiles.lasting_tile(item, step, at.KEYS), 0, True)
        values = self._half(pipes.tiles.lasting_tile(item, step, at.VALUES), 0, True)
        queries = self._half(pipes.steps.tile(step, at.QUERIES), 1, False)
        output_grads = self._half(pipes.steps.tile(step, at.OUTPUT_GRADS), 1, False)
        DTYPE: gl.constexpr = queries.dtype
        pipes.steps.wait(step)
        weights, factors, weight_grads = self._weigh(item, step, keys, values)
        if self.tiles.eager:
            weight_grads = warpgroup_mma_wait(0, deps=[weight_grads])
            product_grads = fragments.pack(self._product_grads(step, factors, weight_grads), DTYPE)
        weights = fragments.pack(weights, DTYPE)
        if self.tiles.takes_turns:
            Turns(self.group, 2).pass_on()
        if self.tiles.splits_keys:
            # Only once the weights are rounded are there registers for their gradient, unless the tiles are eager.
            LATE: gl.constexpr = self.tiles.makes_key and not self.tiles.eager
            if LATE:
                weight_grads = start_product(values, output_grads, self.tiles.value_size)
            started, lefts = _start_sums(weights, output_grads, sums[0], has_begun)
            if LATE:
                weight_grads = warpgroup_mma_wait(len(started), deps=[weight_grads])
                product_grads = self._product_grads(step, fragments.widen(weights, DTYPE), weight_grads)
                product_grads = fragments.pack(product_grads, DTYPE)
            if self.tiles.makes_key:
                key_sums, key_lefts = _start_sums(product_grads, queries, sums[1], has_begun)
                started, lefts = started + key_sums, lefts + key_lefts
            if self.tiles.makes_query:
                self._share(step, (product_grads,))
            done = warpgroup_mma_wait(0, deps=started + lefts)
            sums = done[: len(sums[0])], done[len(sums[0]) : len(started)]
        else:
            self._share(step, (product_grads, weights))
            pipes.grads.wait(step)
            all_weights, all_grads = pipes.grads.tile(step, at.WEIGHTS), pipes.grads.tile(step, at.PRODUCT_GRADS)
            value_sum = warpgroup_mma(all_weights, output_grads, sums[0][0], use_acc=has_begun, is_async=True)
            key_sum = warpgroup_mma(all_grads, queries, sums[1][0], use_acc=has_begun, is_async=True)
            value_sum, key_sum = warpgroup_mma_wait(0, deps=[value_sum, key_sum])
            sums = (value_sum,), (key_sum,)
            pipes.grads.release(step)
        pipes.steps.release(step)
        return sums

    @gluon.jit
    def finish(self, item: gl.tensor, sums: gl.tuple) -> None:
        tiles = self.pipes.tiles
        batch, head, row = tiles.note(item, at.BATCH), tiles.note(item, at.HEAD), tiles.note(item, at.FIRST_KEY)
        tiles.release(item)
        ROW_HALF: gl.constexpr = self.group if self.tiles.splits_keys else 0
        COLUMN_HALF: gl.constexpr = self.group - ROW_HALF
        row += ROW_HALF * fragments.ROWS
        SIZES: gl.constexpr = (self.tiles.value_size, self.tiles.key_size)
        factors = (1.0 if self.rule.dropout is None else self.rule.dropout.gain, scoring.scale_of(self.rule, batch))
        for grad in gl.static_range(2):
            for part in gl.static_range(len(sums[grad])):
                array = Dense(self.grads[grad], self.view.rows, self.heads, SIZES[grad])
                tile = sums[grad][part] * factors[grad]
                array.store(batch, row, head, (COLUMN_HALF + part) * sums[grad][0].shape[1], tile)


@gluon.jit
def _zeros(WIDTHS: gl.constexpr) -> gl.tuple:
    parts: gl.tuple = ()
    for part in gl.static_range(len(WIDTHS)):
        parts += (fragments.zeros(WIDTHS[part]),)
    return parts


@gluon.jit
def _accumulate(accumulator: Accumulator) -> None:
    TILES: gl.constexpr = accumulator.tiles
    tiles = accumulator.pipes.tiles
    sums = _zeros(TILES.value_parts), _zeros(TILES.key_parts)
    step, item = gl.to_tensor(0), gl.to_tensor(0)
    if TILES.takes_turns:
        Turns(accumulator.group, 2).open()
    tiles.wait(item)
    steps = tiles.note(item, at.STEPS)
    while steps > 0:
        gl.assume(steps > 0)
        for done in range(steps):
            sums = accumulator.step(item, step, sums, done > 0)
            step += 1
        accumulator.finish(item, sums)
        item += 1
        tiles.wait(item)
        steps = tiles.note(item, at.STEPS)
    if TILES.takes_turns:
        Turns(accumulator.group, 2).close()


@gluon.jit
def hopper_attention_backward(
    query: Operand,
    key: Operand,
    value: Operand,
    output_grad: Operand,
    statistics: Statistics,
    view: Visibility,
    rule: Scoring,
    schedule: gl.tuple,
    heads: gl.tensor,
    queries: Queries,
    sums: gl.tensor,
    query_grad: gl.tensor,
    key_grad: gl.tensor,
    value_grad: gl.tensor,
    TILES: gl.constexpr,
) -> None:
    """The gradients have `heads` heads, each summing a share of the query heads. Those not made here are None."""
    pipes = Pipes.allocate(query.descriptor.dtype, TILES, statistics.offsets.layout)
    first = Accumulator(pipes, view, rule, (value_grad, key_grad), heads, TILES, 0)
    second = Accumulator(pipes, view, rule, (value_grad, key_grad), heads, TILES, 1)
    order = Schedule(*schedule)
    if not TILES.makes_query:
        gl.warp_specialize(
            [
                (_accumulate, (first,)),
                (_accumulate, (second,)),
                (loading.load, (pipes, query, key, value, output_grad, statistics, view, order, heads, TILES)),
            ],
            [4, 1],
            [232, 40],
        )
    elif not TILES.has_chores:
        gl.warp_specialize(
            [
                (_accumulate, (first,)),
                (_accumulate, (second,)),
                (query_sums.add, (Sums(sums, queries, order, False), pipes)),
                (loading.load, (pipes, query, key, value, output_grad, statistics, view, order, heads, TILES)),
            ],
            [4, 4, 1],
            [208, 64, 32],
        )
    else:
        tended = Sums(sums, queries, order, True)
        gl.warp_specialize(
            [
                (_accumulate, (first,)),
                (_accumulate, (second,)),
                (query_sums.add, (tended, pipes)),
                (loading.load, (pipes, query, key, value, output_grad, statistics, view, order, heads, TILES)),
                (query_sums.clear_ahead, (tended,)),
                (query_sums.round_behind, (tended, query_grad)),
                (query_sums.round_behind, (tended, query_grad)),
            ],
            [4, 4, 1, 1, 1, 1],
            [208, 64, 32, 32, 32, 32],
        )
