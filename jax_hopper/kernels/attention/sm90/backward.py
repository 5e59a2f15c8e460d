"""The backward kernel: five products in one pass, or in two for the head sizes that `heuristics` names.

A CTA owns a tile of keys, and steps through every block of queries, of every head, that sees it. One producer warp
loads them. Two consumer warpgroups recompute the weights P, transposed, and keep the tile's dK and dV in registers.
A third consumer multiplies their dS by the keys, and adds the result to the dQ accumulator. Three more warps may
zero and convert that accumulator, as `dq_accum` describes.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from jax_hopper.kernels.attention import score
from jax_hopper.kernels.attention.block_mask import BlockMask
from jax_hopper.kernels.attention.preprocess import Statistics
from jax_hopper.kernels.attention.score import ScoreFunction
from jax_hopper.kernels.attention.sm90 import backward_pipelines as at
from jax_hopper.kernels.attention.sm90 import dq_accum
from jax_hopper.kernels.attention.sm90.backward_pipelines import BackwardPipelines
from jax_hopper.kernels.attention.sm90.backward_producer import producer
from jax_hopper.kernels.attention.sm90.dq_accum import DqAccum, DqLayout
from jax_hopper.kernels.attention.sm90.operands import Dense, TmaOperand
from jax_hopper.kernels.attention.sm90.scores import apply_mask, product_count, start_product
from jax_hopper.kernels.sm90 import fragments
from jax_hopper.kernels.sm90.aggregate import aggregate
from jax_hopper.kernels.sm90.ping_pong import PingPong
from jax_hopper.kernels.sm90.tile_scheduler import TileScheduler


@gluon.jit
def _start_mma(
    packed: gl.tensor, rhs: gl.shared_memory_descriptor, parts: gl.tuple, has_begun: gl.tensor
) -> tuple[gl.tuple, gl.tuple]:
    """Starts adding a product to an accumulator's parts. Returns them, and the operands to hold until they are done."""
    started: gl.tuple = ()
    held: gl.tuple = ()
    for part in gl.static_range(len(parts)):
        columns = rhs.slice(part * parts[0].shape[1], parts[part].shape[1], 1)
        lhs = fragments.as_lhs(packed, columns)
        started += (warpgroup_mma(lhs, columns, parts[part], use_acc=has_begun, is_async=True),)
        held += (lhs,)
    return started, held


@aggregate
class Consumer:
    """One of the two warpgroups that hold the key and value gradients.

    With 128 keys, each takes half of them, and multiplies its weights straight from registers. With 64, because a
    wide head leaves no registers for more, each scores half of the queries and accumulates half of the columns.
    """

    pipelines: BackwardPipelines
    mask: gl.tuple
    score_fn: gl.tuple
    grads: gl.tuple  # Pointers to the value's and the key's.
    heads: gl.tensor
    config: gl.constexpr
    index: gl.constexpr
    ping_pong: PingPong

    @gluon.jit
    def _half(
        self, tile: gl.shared_memory_descriptor, AXIS: gl.constexpr, IS_KEYS: gl.constexpr
    ) -> gl.shared_memory_descriptor:
        """This warpgroup's part of an axis, which is all of it unless that kind of axis is the one that is split."""
        if self.config.splits_keys == IS_KEYS:
            return tile.slice(self.index * tile.shape[AXIS] // 2, tile.shape[AXIS] // 2, AXIS)
        else:
            return tile

    @gluon.jit
    def _own_queries(self, step: gl.tensor, BUFFER: gl.constexpr) -> gl.shared_memory_descriptor:
        return self._half(self.pipelines.qdo.tile(step, BUFFER), 0, False)

    @gluon.jit
    def _per_query(self, step: gl.tensor, BUFFER: gl.constexpr, like: gl.tensor) -> gl.tensor:
        return self._own_queries(step, BUFFER).load(gl.SliceLayout(0, like.type.layout))[None, :]

    @gluon.jit
    def _corner(self, work: gl.tensor, step: gl.tensor) -> tuple[gl.tensor, gl.tensor, gl.tensor, gl.tensor]:
        """The batch, query head, first key and first query. Reading them anew is cheaper than keeping registers."""
        row, column = self.pipelines.kv.metadata(work, at.FIRST_KEY), self.pipelines.qdo.metadata(step, at.FIRST_QUERY)
        if self.config.splits_keys:
            row += self.index * fragments.ROWS
        else:
            column += self.index * self.config.block_m // 2
        return self.pipelines.kv.metadata(work, at.BATCH), self.pipelines.qdo.metadata(step, at.QUERY_HEAD), row, column

    @gluon.jit
    def _softmax(
        self, work: gl.tensor, step: gl.tensor, keys: gl.shared_memory_descriptor, values: gl.shared_memory_descriptor
    ) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
        """P after dropout; what multiplies `dP - delta`, negated where dropped; and dP, if `early_dp` starts it."""
        queries = self._own_queries(step, at.QUERIES)
        needs_mask = self.pipelines.qdo.metadata(step, at.NEEDS_MASK)
        products = start_product(keys, queries, self.config.key_size)
        dp = ()
        if self.config.early_dp:
            dp = start_product(values, self._own_queries(step, at.OUTPUT_GRADS), self.config.value_size)
        batch, bias = 0, 0.0
        if self.score_fn.reads_positions or self.score_fn.traced_scale is not None:
            batch, head, row, column = self._corner(work, step)
            rows, columns = fragments.coordinates(row, column, queries.shape[0])
            bias = score.load_bias(self.score_fn, batch, head, columns, rows)
        products = warpgroup_mma_wait(product_count(self.config.value_size) * self.config.early_dp, deps=[products])
        scores, slope = score.apply(self.score_fn, batch, products, bias)
        if needs_mask:
            scores = apply_mask(self.mask, *self._corner(work, step), scores - self._per_query(step, at.SHIFTS, scores))
        self.ping_pong.wait()
        weights = gl.exp2(gl.fma(scores, self.score_fn.unit_log2, -self._per_query(step, at.OFFSETS, scores)))
        factors = weights * slope if len(slope.shape) else weights
        IS_P: gl.constexpr = len(slope.shape) == 0 and self.score_fn.dropout is None
        gl.static_assert(IS_P or self.config.early_dp, "A late dP is multiplied by P alone.")
        if self.score_fn.dropout is not None:
            is_kept = score.is_kept(self.score_fn.dropout, batch, head, columns, rows)
            weights, factors = gl.where(is_kept, weights, 0.0), gl.where(is_kept, factors, -factors)
        return weights, factors, dp

    @gluon.jit
    def _ds(self, step: gl.tensor, factors: gl.tensor, dp: gl.tensor) -> gl.tensor:
        if self.score_fn.dropout is not None:
            factors, dp = gl.abs(factors), gl.where(factors > 0, dp * self.score_fn.dropout.gain, 0.0)
        return factors * (dp - self._per_query(step, at.DELTAS, factors))

    @gluon.jit
    def _store_ds(self, step: gl.tensor, packed: gl.tuple) -> None:
        pipeline = self.pipelines.ds
        pipeline.producer_acquire(step, (self.pipelines.qdo.metadata(step, at.STATS_ROW),) if self.index == 0 else ())
        for buffer in gl.static_range(len(packed)):
            own = self._half(self._half(pipeline.tile(step, buffer), 0, True), 1, False)
            own.store(fragments.unpack(packed[buffer], own.dtype))
        fence_async_shared()
        pipeline.producer_commit(step)

    @gluon.jit
    def step(self, work: gl.tensor, step: gl.tensor, acc: gl.tuple, has_begun: gl.tensor) -> gl.tuple:
        """`acc` holds dV and dK, each in parts. One that this pass does not compute has none."""
        pipelines = self.pipelines
        keys = self._half(pipelines.kv.resident_tile(work, step, at.KEYS), 0, True)
        values = self._half(pipelines.kv.resident_tile(work, step, at.VALUES), 0, True)
        queries = self._half(pipelines.qdo.tile(step, at.QUERIES), 1, False)
        output_grads = self._half(pipelines.qdo.tile(step, at.OUTPUT_GRADS), 1, False)
        DTYPE: gl.constexpr = queries.dtype
        pipelines.qdo.consumer_wait(step)
        weights, factors, dp = self._softmax(work, step, keys, values)
        if self.config.early_dp:
            dp = warpgroup_mma_wait(0, deps=[dp])
            ds = fragments.pack(self._ds(step, factors, dp), DTYPE)
        weights = fragments.pack(weights, DTYPE)
        self.ping_pong.arrive()
        if self.config.splits_keys:
            # Without `early_dp`, there are registers for dP only once P is rounded.
            LATE: gl.constexpr = self.config.computes_dk and not self.config.early_dp
            if LATE:
                dp = start_product(values, output_grads, self.config.value_size)
            started, held = _start_mma(weights, output_grads, acc[0], has_begun)
            if LATE:
                dp = warpgroup_mma_wait(len(started), deps=[dp])
                ds = self._ds(step, fragments.widen(weights, DTYPE), dp)
                ds = fragments.pack(ds, DTYPE)
            if self.config.computes_dk:
                dk, dk_held = _start_mma(ds, queries, acc[1], has_begun)
                started, held = started + dk, held + dk_held
            if self.config.computes_dq:
                self._store_ds(step, (ds,))
            done = warpgroup_mma_wait(0, deps=started + held)
            acc = done[: len(acc[0])], done[len(acc[0]) : len(started)]
        else:
            self._store_ds(step, (ds, weights))
            pipelines.ds.consumer_wait(step)
            all_weights, all_ds = pipelines.ds.tile(step, at.P), pipelines.ds.tile(step, at.DS)
            dv = warpgroup_mma(all_weights, output_grads, acc[0][0], use_acc=has_begun, is_async=True)
            dk = warpgroup_mma(all_ds, queries, acc[1][0], use_acc=has_begun, is_async=True)
            dv, dk = warpgroup_mma_wait(0, deps=[dv, dk])
            acc = (dv,), (dk,)
            pipelines.ds.consumer_release(step)
        pipelines.qdo.consumer_release(step)
        return acc

    @gluon.jit
    def epilogue(self, work: gl.tensor, acc: gl.tuple) -> None:
        kv = self.pipelines.kv
        batch, head, row = kv.metadata(work, at.BATCH), kv.metadata(work, at.HEAD), kv.metadata(work, at.FIRST_KEY)
        kv.consumer_release(work)
        ROW_HALF: gl.constexpr = self.index if self.config.splits_keys else 0
        COLUMN_HALF: gl.constexpr = self.index - ROW_HALF
        row += ROW_HALF * fragments.ROWS
        SIZES: gl.constexpr = (self.config.value_size, self.config.key_size)
        gain = 1.0 if self.score_fn.dropout is None else self.score_fn.dropout.gain
        factors = (gain, score.scale_of(self.score_fn, batch))
        for grad in gl.static_range(2):
            for part in gl.static_range(len(acc[grad])):
                array = Dense(self.grads[grad], self.mask.rows, self.heads, SIZES[grad])
                tile = acc[grad][part] * factors[grad]
                array.store(batch, row, head, (COLUMN_HALF + part) * acc[grad][0].shape[1], tile)


@gluon.jit
def _zeros(WIDTHS: gl.constexpr) -> gl.tuple:
    parts: gl.tuple = ()
    for part in gl.static_range(len(WIDTHS)):
        parts += (fragments.zeros(WIDTHS[part]),)
    return parts


@gluon.jit
def _consumer(consumer: Consumer) -> None:
    CONFIG: gl.constexpr = consumer.config
    kv = consumer.pipelines.kv
    acc = _zeros(CONFIG.value_parts), _zeros(CONFIG.key_parts)
    step, work = gl.to_tensor(0), gl.to_tensor(0)
    consumer.ping_pong.start()
    kv.consumer_wait(work)
    steps = kv.metadata(work, at.STEPS)
    while steps > 0:
        gl.assume(steps > 0)
        for done in range(steps):
            acc = consumer.step(work, step, acc, done > 0)
            step += 1
        consumer.epilogue(work, acc)
        work += 1
        kv.consumer_wait(work)
        steps = kv.metadata(work, at.STEPS)
    consumer.ping_pong.finish()


@gluon.jit
def hopper_attention_backward(
    query: TmaOperand,
    key: TmaOperand,
    value: TmaOperand,
    output_grad: TmaOperand,
    statistics: Statistics,
    mask: BlockMask,
    score_fn: ScoreFunction,
    schedule: gl.tuple,
    heads: gl.tensor,
    layout: DqLayout,
    accum: gl.tensor,
    query_grad: gl.tensor,
    key_grad: gl.tensor,
    value_grad: gl.tensor,
    CONFIG: gl.constexpr,
) -> None:
    """The gradients have `heads` heads, each summing equally many query heads. Those not computed here are None."""
    pipelines = BackwardPipelines.allocate(query.descriptor.dtype, CONFIG, statistics.offsets.layout)
    scheduler, grads = TileScheduler(*schedule), (value_grad, key_grad)
    first = Consumer(pipelines, mask, score_fn, grads, heads, CONFIG, 0, PingPong(0, 2, CONFIG.ping_pong))
    second = Consumer(pipelines, mask, score_fn, grads, heads, CONFIG, 1, PingPong(1, 2, CONFIG.ping_pong))
    if not CONFIG.computes_dq:
        gl.warp_specialize(
            [
                (_consumer, (first,)),
                (_consumer, (second,)),
                (producer, (pipelines, query, key, value, output_grad, statistics, mask, scheduler, heads, CONFIG)),
            ],
            [4, 1],
            [232, 40],
        )
    elif not CONFIG.fuses_dq:
        gl.warp_specialize(
            [
                (_consumer, (first,)),
                (_consumer, (second,)),
                (dq_accum.consumer, (DqAccum(accum, layout, scheduler), pipelines, CONFIG)),
                (producer, (pipelines, query, key, value, output_grad, statistics, mask, scheduler, heads, CONFIG)),
            ],
            [4, 4, 1],
            [208, 64, 32],
        )
    else:
        dq = DqAccum(accum, layout, scheduler)
        gl.warp_specialize(
            [
                (_consumer, (first,)),
                (_consumer, (second,)),
                (dq_accum.consumer, (dq, pipelines, CONFIG)),
                (producer, (pipelines, query, key, value, output_grad, statistics, mask, scheduler, heads, CONFIG)),
                (dq_accum.zero_ahead, (dq,)),
                (dq_accum.convert_behind, (dq, query_grad)),
                (dq_accum.convert_behind, (dq, query_grad)),
            ],
            [4, 4, 1, 1, 1, 1],
            [208, 64, 32, 32, 32, 32],
        )
