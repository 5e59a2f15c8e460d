"""The forward kernel. One producer warp loads, and each consumer warpgroup attends for 64 queries of a tile.

A step multiplies the queries by one block of keys, and the previous step's weights by their values. Steps run on
across tiles, so a tile's last product and its output overlap the next tile's first scores. Pages of 8 bits reach the
consumers through a further warpgroup, which widens them.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from jax_hopper.kernels.attention import score
from jax_hopper.kernels.attention.block_mask import BlockMask
from jax_hopper.kernels.attention.score import ScoreFunction
from jax_hopper.kernels.attention.sm90 import promotion, token_scales, vectors, widening
from jax_hopper.kernels.attention.sm90.forward_epilogue import Epilogue, WorkTile
from jax_hopper.kernels.attention.sm90.forward_producer import END, HIDDEN, ForwardPipelines, producer
from jax_hopper.kernels.attention.sm90.operands import TmaOperand, pipeline_of
from jax_hopper.kernels.attention.sm90.scores import (
    apply_mask,
    cannot_defer,
    defers_scale,
    drop,
    in_pieces,
    mod_operands,
    start_product,
)
from jax_hopper.kernels.attention.sm90.softmax import FLOAT16_LIFT, Softmax
from jax_hopper.kernels.attention.sm90.vectors import Staged, Vectors
from jax_hopper.kernels.sm90 import fragments, ptx, row_sums, wgmma
from jax_hopper.kernels.sm90.aggregate import aggregate
from jax_hopper.kernels.sm90.ping_pong import PingPong
from jax_hopper.kernels.sm90.pipeline import Pipeline
from jax_hopper.kernels.sm90.tile_scheduler import TileScheduler
from jax_hopper.kernels.sm90.tiles import allocate_tiles


@gluon.jit
def _widener(narrow: ForwardPipelines, wide: ForwardPipelines) -> None:
    step, column = gl.to_tensor(0), gl.to_tensor(0)
    while column != END:
        narrow.keys.consumer_wait(step)
        column = narrow.keys.metadata(step, 0)
        widening.pass_on(narrow.keys, wide.keys, step, (gl.maximum(column, 0), narrow.keys.metadata(step, 1)))
        narrow.values.consumer_wait(step)
        widening.pass_on(narrow.values, wide.values, step, ())
        step += 1


@aggregate
class Consumer:
    pipelines: ForwardPipelines
    ping_pong: PingPong
    mask: gl.tuple
    score_fn: gl.tuple
    for_remainder: gl.tuple  # The constants of `row_sums` and the totals of `promotion`, or nothing.

    @gluon.jit
    def step(
        self, tile: WorkTile, work: gl.tensor, step: gl.tensor, place: gl.tuple, state: gl.tuple, FIRST: gl.constexpr
    ) -> gl.tuple:
        """`state` is the softmax, the weights that wait for their values, the accumulators without those, and any unit.

        The accumulators hold the output and, for its remainder, the `row_sums` of the weights. If each value has a
        scale, they count in units of the largest so far, which keeps the scaled weights in float16's range.
        """
        pipelines = self.pipelines
        has_begun, is_last = place
        softmax, weights, acc, unit = state
        keys, values = pipelines.keys.tile(step), pipelines.values.tile(step)
        pipelines.keys.consumer_wait(step)
        column, is_partial = pipelines.keys.metadata(step, 0), pipelines.keys.metadata(step, 1)
        bias = 0.0
        if self.score_fn.bias is not None and self.score_fn.bias.array is not None:
            rows, columns = fragments.coordinates(tile.row, column, keys.shape[0])
            bias = score.load_bias(self.score_fn, tile.batch, tile.head, rows, columns)

        self.ping_pong.wait()
        queries = pipelines.queries.resident_tile(work, step)
        if queries.dtype != keys.dtype:
            queries = queries.reinterpret(keys.dtype)
        products = start_product(in_pieces(queries, pipelines.size), keys, pipelines.size)
        pipelines.values.consumer_wait(step)
        lhs = weights
        if len(self.for_remainder) > 0:
            started = row_sums.start_product(lhs, values, self.for_remainder[0], acc[0], acc[1], has_begun)
        elif pipelines.config.narrow_stages > 0:
            started = (wgmma.start_product(lhs, values, acc[0], has_begun),)
        else:
            lhs = fragments.as_lhs(weights, values)
            started = (warpgroup_mma(lhs, values, acc[0], use_acc=has_begun, is_async=True),)
        self.ping_pong.arrive()

        products = warpgroup_mma_wait(1, deps=[products])
        pipelines.keys.consumer_release(step)
        by_query = pipelines.by_query.at(pipelines.queries.stage(work))
        by_key = pipelines.by_key_at(step)
        if len(by_query.buffers) == 0:
            pipelines.queries.consumer_release(work, is_last)
        if by_key.has("bias"):
            bias = by_key.along_columns("bias")
        if by_key.has("key_scale"):
            products *= by_key.along_columns("key_scale")
        scale = tile.scale.to(gl.float32, bitcast=True)
        scores, by_row = products, fragments.along_rows(scale, products)
        if self.score_fn.mod is not None:
            corner = (tile.batch, tile.head, tile.row, column)
            WINDOW: gl.constexpr = ((pipelines.config.consumers - self.ping_pong.consumer) * fragments.ROWS, 1, 1)
            operands = mod_operands(self.score_fn.mod, self.mask, corner, (by_query, by_key), WINDOW, scores)
            scores = score.with_mod(self.score_fn, by_row, products, bias, operands)[0]
        elif cannot_defer(self.score_fn, scale) if defers_scale(self.score_fn) else True:
            scores = score.apply(self.score_fn, by_row, scores, bias)[0]
        # Ahead of the branch, a full block's maxima are found while its tanh or its bias is applied.
        EARLY_MAX: gl.constexpr = (
            self.score_fn.softcap is not None or self.score_fn.bias is not None or self.score_fn.mod is not None
        )
        maxes = fragments.thread_max(scores) if EARLY_MAX else ()
        FOR_MASK_MOD: gl.constexpr = vectors.count(by_key.names, "mask_mod")
        if is_partial:
            # Rows past the end see nothing.
            row = gl.where(is_partial == HIDDEN, self.mask.rows, tile.row) if pipelines.is_split else tile.row
            scores = apply_mask(self.mask, (tile.batch, tile.head, row, column), by_query, by_key, scores)
            maxes = fragments.thread_max(scores) if EARLY_MAX else ()
            if FOR_MASK_MOD > 0 and FOR_MASK_MOD == len(by_key.buffers):
                fence_async_shared()
        maxes = maxes if EARLY_MAX else fragments.thread_max(scores)
        deferred = gl.where(cannot_defer(self.score_fn, scale), 1.0, scale) if defers_scale(self.score_fn) else None
        softmax, next_weights, needs_rescale, rescale = softmax.update(
            scores, maxes, deferred, FIRST, self.score_fn.is_batch_invariant
        )
        if self.score_fn.dropout is not None:
            noise = by_query.along_rows("query_noise", scores), by_key.along_columns("key_noise")
            kept = drop(self.score_fn.dropout, noise, next_weights, 0.0)
            softmax, next_weights = softmax.drop(next_weights, kept), kept
        if by_key.has("value_scale"):
            earlier, unit = unit[0], (token_scales.largest(by_key.buffer("value_scale"), unit[0]),)
            inverse = gl.fdiv(1.0, unit[0])
            next_weights *= by_key.along_columns("value_scale") * inverse
            needs_rescale |= unit[0] > earlier
            rescale *= gl.where(unit[0] > earlier, earlier * inverse, 1.0)
        if len(by_key.buffers) > FOR_MASK_MOD:
            # A release does not wait for loads from shared memory, which TMA could then overtake.
            fence_async_shared()
        if len(by_query.buffers) > 0:
            pipelines.queries.consumer_release(work, is_last)

        acc = warpgroup_mma_wait(0, deps=started + (lhs,))[:-1]
        pipelines.values.consumer_release(step)
        weights = fragments.pack(next_weights, values.dtype)
        if not FIRST:
            if needs_rescale:
                acc = [part * fragments.along_rows(rescale, part) for part in acc]
        return softmax, weights, acc, unit

    @gluon.jit
    def run(
        self, tile: WorkTile, work: gl.tensor, first_step: gl.tensor, start: gl.tensor, stop: gl.tensor, state: gl.tuple
    ) -> gl.tuple:
        """Takes the tile's steps from `start` to `stop`, and begins the accumulators afresh."""
        softmax, weights, acc, unit = state
        for done in range(start, stop):
            place = (done > start, done == tile.steps - 1)
            softmax, weights, acc, unit = self.step(
                tile, work, first_step + done, place, (softmax, weights, acc, unit), False
            )
        return softmax, weights, acc, unit

    @gluon.jit
    def run_with_promotion(self, tile: WorkTile, work: gl.tensor, first_step: gl.tensor, state: gl.tuple) -> gl.tuple:
        STEPS: gl.constexpr = promotion.KEYS // self.pipelines.keys.buffers[0].shape[1]
        softmax, weights, acc, unit = state
        for start in range(1, tile.steps, STEPS):
            row_max, stop = softmax.row_max, gl.minimum(start + STEPS, tile.steps)
            softmax, weights, acc, unit = self.run(tile, work, first_step, start, stop, (softmax, weights, acc, unit))
            warpgroup = gl.program_id(0) * self.ping_pong.consumers + self.ping_pong.consumer + ptx.opaque_zero(start)
            if start > 1:
                acc = promotion.with_totals(self.for_remainder[1], warpgroup, acc, softmax.rescale_since(row_max))
            if stop < tile.steps:
                promotion.store(self.for_remainder[1], warpgroup, acc)
        return softmax, weights, acc, unit


@gluon.jit
def _consumer(consumer: Consumer, epilogue: Epilogue) -> None:
    queries, ping_pong = consumer.pipelines.queries, consumer.ping_pong
    VALUES: gl.constexpr = consumer.pipelines.values.buffers[0].shape
    step, work = gl.to_tensor(0), gl.to_tensor(ping_pong.consumer)
    CONVERTS: gl.constexpr = queries.buffers[0].dtype != consumer.pipelines.keys.buffers[0].dtype
    no_scale = gl.zeros([fragments.ROWS], gl.int32, fragments.PER_ROW) if CONVERTS else step
    tile = WorkTile(step, step, step, step, no_scale)
    normaliser = gl.zeros([fragments.ROWS], gl.float32, fragments.PER_ROW)
    unmultiplied = normaliser
    HAS_DROPOUT: gl.constexpr = consumer.score_fn.dropout is not None
    HAS_SINKS: gl.constexpr = consumer.score_fn.sinks is not None
    gain = consumer.score_fn.dropout.gain if HAS_DROPOUT else 1.0
    weights = fragments.pack(fragments.zeros(VALUES[1]), consumer.pipelines.values.buffers[0].dtype)
    acc: gl.tuple = (fragments.zeros(VALUES[2]),)
    if len(consumer.for_remainder) > 0:
        acc += (fragments.zeros(row_sums.COLUMNS),)
    ping_pong.start()
    while (step == 0) | (tile.steps > 0):
        finished = tile
        queries.consumer_wait(work)
        tile = WorkTile(*[queries.metadata(work, word) for word in (0, 1, 2, 3, 4)])
        sink = queries.metadata(work, 5).to(gl.float32, bitcast=True) if HAS_SINKS else float("-inf")
        if consumer.score_fn.value_scale is not None:
            value_scale = queries.metadata(work, 6 if HAS_SINKS else 5).to(gl.float32, bitcast=True)
        if CONVERTS:
            powers = widening.queries_to_float16(in_pieces(queries.tile(work), consumer.pipelines.size))
            scales = tile.scale.to(gl.float32, bitcast=True) * powers
            tile = WorkTile(tile.batch, tile.head, tile.row, tile.steps, scales.to(gl.int32, bitcast=True))
        IS_SCALED: gl.constexpr = consumer.pipelines.by_key.has("value_scale")
        LIFT: gl.constexpr = FLOAT16_LIFT if CONVERTS or IS_SCALED else 0.0
        softmax = Softmax.start(consumer.score_fn.unit_log2, sink, len(epilogue.max_logits) > 0, LIFT)
        state = (softmax, weights, acc, (gl.to_tensor(score.LEAST_SCALE),) if IS_SCALED else ())
        state = consumer.step(tile, work, step, (finished.steps > 1, tile.steps == 1), state, True)
        if step > 0:
            epilogue.write_output(finished, ping_pong.consumer, state[2], (normaliser, unmultiplied, gain))
        if len(consumer.for_remainder) == 0:
            softmax, weights, acc, unit = consumer.run(tile, work, step, 1, tile.steps, state)
        else:
            softmax, weights, acc, unit = consumer.run_with_promotion(tile, work, step, state)
        step += gl.maximum(tile.steps, 1)
        normaliser, log_sum = softmax.finish()
        if consumer.score_fn.value_scale is not None:
            normaliser *= value_scale
        elif IS_SCALED:
            normaliser *= unit[0]
        if HAS_DROPOUT or HAS_SINKS:
            unmultiplied = gl.sum(softmax.unmultiplied, 1)
        epilogue.write_statistics(tile, log_sum, softmax.shift(), softmax.largest)
        work += ping_pong.consumers
    ping_pong.finish()
    tma.store_wait(0)


@gluon.jit
def hopper_attention_forward(
    query: TmaOperand,
    key: TmaOperand,
    value: TmaOperand,
    by_query: Vectors,
    by_key: Vectors,
    mask: BlockMask,
    score_fn: ScoreFunction,
    splits: gl.tensor,
    schedule: gl.tuple,
    log_sums: gl.tensor,
    shifts: gl.tensor,
    max_logits: gl.tensor,
    totals: gl.tensor,
    output: tma.tensor_descriptor,
    remainder: tma.tensor_descriptor,
    CONFIG: gl.constexpr,
) -> None:
    CONSUMERS: gl.constexpr = CONFIG.consumers
    DTYPE: gl.constexpr = output.dtype
    WIDE: gl.constexpr = gl.float16 if CONFIG.narrow_stages > 0 else DTYPE
    FILLERS: gl.constexpr = widening.WARPS if CONFIG.narrow_stages > 0 else 1
    queries = pipeline_of((query,), CONSUMERS * CONFIG.q_stages, CONFIG.key_width, 4)
    keys, values = [
        Pipeline.over((allocate_tiles(WIDE, CONFIG.kv_stages, key.rows, width),), 4 * CONSUMERS, FILLERS)
        for width in (CONFIG.key_width, CONFIG.value_width)
    ]
    staged = Staged.allocate(by_query, CONSUMERS * CONFIG.q_stages), Staged.allocate(by_key, CONFIG.by_key_stages)
    pipelines = ForwardPipelines(queries, keys, values, *staged, CONFIG, query.size, splits is not None)
    arrays: gl.tuple = (output,)
    for_remainder: gl.tuple = ()
    if remainder is not None:
        arrays = (output, remainder)
        for_remainder = (row_sums.allocate_constants(DTYPE, CONFIG.value_width), totals)
    staging = allocate_tiles(DTYPE, CONSUMERS, fragments.ROWS, output.block_shape[-1])
    epilogue = Epilogue(arrays, staging, log_sums, shifts, () if max_logits is None else (max_logits,))
    first = (Consumer(pipelines, PingPong(0, CONSUMERS, True), mask, score_fn, for_remainder), epilogue)
    second = (Consumer(pipelines, PingPong(1, CONSUMERS, True), mask, score_fn, for_remainder), epilogue)
    scheduler = TileScheduler(*schedule) if query.pages is None else TileScheduler.for_heads_in_use(*schedule)
    if CONFIG.narrow_stages > 0:
        keys = pipeline_of((key,), CONFIG.narrow_stages, CONFIG.key_width, widening.WARPS)
        values = pipeline_of((value,), CONFIG.narrow_stages, CONFIG.value_width, widening.WARPS)
        narrow = ForwardPipelines(queries, keys, values, *staged, CONFIG, query.size, splits is not None)
        gl.warp_specialize(
            [
                (_consumer, first),
                (_consumer, second),
                (producer, (narrow, query, key, value, by_query, by_key, mask, score_fn, splits, scheduler)),
                (_widener, (narrow, pipelines)),
            ],
            [4, 1, widening.WARPS],
            [208, 40, 56],
        )
    elif CONSUMERS == 2:
        gl.warp_specialize(
            [
                (_consumer, first),
                (_consumer, second),
                (producer, (pipelines, query, key, value, by_query, by_key, mask, score_fn, splits, scheduler)),
            ],
            [4, 1],
            [232, 40],
        )
    else:
        third = (Consumer(pipelines, PingPong(2, CONSUMERS, True), mask, score_fn, for_remainder), epilogue)
        gl.warp_specialize(
            [
                (_consumer, first),
                (_consumer, second),
                (_consumer, third),
                (producer, (pipelines, query, key, value, by_query, by_key, mask, score_fn, splits, scheduler)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
