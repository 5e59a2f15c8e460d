"""The forward kernel. One producer warp loads, and each consumer warpgroup attends for 64 queries of a tile.

A step multiplies the queries by one block of keys, and the previous step's weights by their values. Steps run on
across tiles, so a tile's last product and its output overlap the next tile's first scores. Float8 pages reach the
consumers through a further warpgroup, which widens them.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from jax_hopper.kernels.attention import block_mask, distances, score
from jax_hopper.kernels.attention.block_mask import BlockMask
from jax_hopper.kernels.attention.lookups import look_up
from jax_hopper.kernels.attention.score import ScoreFunction
from jax_hopper.kernels.attention.sm90 import promotion, vectors, widening
from jax_hopper.kernels.attention.sm90.forward_epilogue import Epilogue, WorkTile
from jax_hopper.kernels.attention.sm90.operands import Head, TmaOperand, pipeline_of, tile_bytes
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
from jax_hopper.kernels.attention.sm90.zero_fill import PaddedRows
from jax_hopper.kernels.common.strided import divide
from jax_hopper.kernels.sm90 import fragments, ptx, row_sums, wgmma
from jax_hopper.kernels.sm90.aggregate import aggregate
from jax_hopper.kernels.sm90.ping_pong import PingPong
from jax_hopper.kernels.sm90.pipeline import Pipeline
from jax_hopper.kernels.sm90.tile_scheduler import TileScheduler
from jax_hopper.kernels.sm90.tiles import allocate_tiles

# In place of whether a block is partial: a split that has no blocks of its own visits another's, and sees none of it.
_HIDDEN = gl.constexpr(2)
# In place of a narrow block's first key: no step follows.
_END = gl.constexpr(-1)


@aggregate
class ForwardPipelines:
    queries: Pipeline  # A stage for each consumer. Metadata: a `WorkTile`, and the bits of any sink and value scale.
    keys: Pipeline  # Metadata: the block's first key, and whether the block is partial.
    values: Pipeline  # One step behind the keys.
    by_query: Staged  # In the stages of the queries.
    by_key: Staged  # With the values, which are held longer, but in step with the keys.
    config: gl.constexpr
    size: gl.constexpr  # Of a query or key, which may not fill its tile.
    is_split: gl.constexpr

    @gluon.jit
    def by_key_at(self, step: gl.tensor) -> Staged:
        return self.by_key.at((step.to(gl.uint32) % self.config.by_key_stages).to(gl.int32))


@gluon.jit
def _load_queries(
    pipelines: ForwardPipelines, index: gl.tensor, source: Head, by_query: Vectors, place: gl.tuple, metadata: gl.tuple
) -> None:
    pipeline = pipelines.queries
    pipeline.producer_acquire(index, metadata)
    barrier = pipeline.producer_expect_tx(index, tile_bytes(source.operand) + vectors.stage_bytes(by_query))
    source.load(metadata[2], barrier, pipeline.tile(index))
    pipelines.by_query.at(pipeline.stage(index)).load(by_query, place, barrier)


@gluon.jit
def _load_values(
    pipelines: ForwardPipelines, index: gl.tensor, source: Head, rows: PaddedRows, by_key: Vectors, place: gl.tuple
) -> None:
    pipeline = pipelines.values
    pipeline.producer_acquire(index)
    if index == 0:
        barrier = pipeline.producer_expect_tx(index, vectors.stage_bytes(by_key))
    else:
        BYTES: gl.constexpr = vectors.stage_bytes(by_key) + tile_bytes(source.operand)
        barrier = pipeline.producer_expect_tx(index, BYTES, rows.are_mixed())
        source.load(rows.first, barrier, pipeline.tile(index))
    pipelines.by_key_at(index).load(by_key, place, barrier)


@gluon.jit
def _skip(pipeline: Pipeline, index: gl.tensor, metadata: gl.tuple = ()) -> None:
    """Commits a stage as it is, for a product whose result is not used."""
    pipeline.producer_acquire(index, metadata)
    pipeline.producer_commit(index)


@gluon.jit
def _padded_in_front(mask: BlockMask, BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr) -> tuple[BlockMask, gl.tensor]:
    """Moves consumers that have no queries from the last tile to the first, which causality makes the shortest.

    Also gives their number of rows. Lists are made for unmoved tiles, and square tiles would gain a partial block.
    """
    if mask.lists is None and BLOCK_M != BLOCK_N:
        spare = (BLOCK_M - 1 - (mask.rows - 1) % BLOCK_M) // fragments.ROWS * fragments.ROWS
        window = (mask.rows + spare, mask.columns, mask.left + spare, mask.right - spare)
        return BlockMask(*window, None, None, None, None, None), spare
    else:
        # Without its function, whose constants would become tensors.
        return BlockMask(*mask[:9], None, mask.lists, mask.counts, mask.transposed), 0


@gluon.jit
def _producer(
    pipelines: ForwardPipelines,
    query: TmaOperand,
    key: TmaOperand,
    value: TmaOperand,
    by_query: Vectors,
    by_key: Vectors,
    mask: BlockMask,
    score_fn: ScoreFunction,
    splits: gl.tensor,
    scheduler: TileScheduler,
) -> None:
    """Any `splits` are the last batch axis."""
    BLOCK_M: gl.constexpr = pipelines.config.consumers * fragments.ROWS
    BLOCK_N: gl.constexpr = key.rows
    BY_DISTANCE: gl.constexpr = vectors.has_distances(by_key.names)
    step, work = gl.to_tensor(0), gl.to_tensor(0)
    values, rows = Head(value, step, step, step), PaddedRows(step, step, value.padding is not None)
    padded, spare = _padded_in_front(mask, BLOCK_M, BLOCK_N)
    tile_index = scheduler.first()
    while scheduler.is_valid(tile_index):
        batch_head, rank = scheduler.locate(tile_index)
        batch, head = divide(batch_head, query.descriptor.shape[1])
        tile = scheduler.tiles_per_head - 1 - rank
        cursor, steps = block_mask.block_range(padded, batch, head, tile, BLOCK_M, BLOCK_N)
        if pipelines.is_split:
            split = divide(batch, splits)[1]
            start, stop = divide(steps * split, splits)[0], divide(steps * (split + 1), splits)[0]
            cursor, steps, is_idle = cursor + start, gl.maximum(stop - start, 1), start == stop
        queries, keys, next_values = Head.of(query, batch, head), Head.of(key, batch, head), Head.of(value, batch, head)
        scale = score.scale_of(score_fn, batch) * score.key_scale_of(score_fn, batch, keys.own_head)
        floats: gl.tuple = (scale,) if score_fn.sinks is None else (scale, look_up(score_fn.sinks, batch, head))
        if score_fn.value_scale is not None:
            floats += (look_up(score_fn.value_scale, batch, keys.own_head),)
        bits: gl.tuple = [x.to(gl.int32, bitcast=True) for x in floats]
        for done in range(steps):
            # Nearest keys first: they tend to score highest, which spares later rescaling.
            column, is_partial = block_mask.block_at(padded, cursor, steps - 1 - done, tile, BLOCK_M, BLOCK_N)
            kind = gl.where(is_idle, _HIDDEN, is_partial.to(gl.int32)) if pipelines.is_split else is_partial
            pipelines.keys.producer_acquire(step, (column, kind))
            keys.load(column, pipelines.keys.producer_expect_tx(step, tile_bytes(key)), pipelines.keys.tile(step))
            least = (distances.least_entry(mask.rows, (tile + 1) * BLOCK_M - spare, column),) if BY_DISTANCE else ()
            _load_values(pipelines, step, values, rows, by_key, (batch, batch_head, column) + least)
            next_rows = PaddedRows.at(value.padding, batch, column, mask.columns, is_partial, BLOCK_N)
            rows.fill(pipelines.values, step, 1)
            if done == 0:
                for consumer in gl.static_range(gl.constexpr(pipelines.config.consumers)):
                    row = tile * BLOCK_M + consumer * fragments.ROWS - spare
                    row = gl.where(row < 0, mask.rows, row)  # Past the end, nothing is read or written.
                    metadata = (batch, head, row, steps) + bits
                    place = (batch, batch_head, row // fragments.ROWS * fragments.ROWS)
                    _load_queries(pipelines, work + consumer, queries, by_query, place, metadata)
            values, rows = next_values, next_rows
            step += 1
        work += pipelines.config.consumers
        tile_index = scheduler.next()
    # One more step carries the last tile's last product.
    _skip(pipelines.keys, step, (_END if key.descriptor.dtype.is_fp8() else 0, 0))
    _load_values(pipelines, step, values, rows, by_key, (0, 0, 0))
    rows.fill(pipelines.values, step, 1)
    for consumer in gl.static_range(gl.constexpr(pipelines.config.consumers)):
        _skip(pipelines.queries, work + consumer, (0, 0, 0, 0))


@gluon.jit
def _widener(narrow: ForwardPipelines, wide: ForwardPipelines) -> None:
    step, column = gl.to_tensor(0), gl.to_tensor(0)
    while column != _END:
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
    ) -> tuple[Softmax, gl.tensor, gl.tuple]:
        """`state` is the softmax, the weights that wait for their values, and the accumulators without those.

        The accumulators hold the output and, for its remainder, the `row_sums` of the weights.
        """
        pipelines = self.pipelines
        has_begun, is_last = place
        softmax, weights, acc = state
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
            row = gl.where(is_partial == _HIDDEN, self.mask.rows, tile.row) if pipelines.is_split else tile.row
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
        return softmax, weights, acc

    @gluon.jit
    def run(
        self, tile: WorkTile, work: gl.tensor, first_step: gl.tensor, start: gl.tensor, stop: gl.tensor, state: gl.tuple
    ) -> gl.tuple:
        """Takes the tile's steps from `start` to `stop`, and begins the accumulators afresh."""
        softmax, weights, acc = state
        for done in range(start, stop):
            place = (done > start, done == tile.steps - 1)
            softmax, weights, acc = self.step(tile, work, first_step + done, place, (softmax, weights, acc), False)
        return softmax, weights, acc

    @gluon.jit
    def run_with_promotion(self, tile: WorkTile, work: gl.tensor, first_step: gl.tensor, state: gl.tuple) -> gl.tuple:
        STEPS: gl.constexpr = promotion.KEYS // self.pipelines.keys.buffers[0].shape[1]
        softmax, weights, acc = state
        for start in range(1, tile.steps, STEPS):
            row_max, stop = softmax.row_max, gl.minimum(start + STEPS, tile.steps)
            softmax, weights, acc = self.run(tile, work, first_step, start, stop, (softmax, weights, acc))
            warpgroup = gl.program_id(0) * self.ping_pong.consumers + self.ping_pong.consumer + ptx.opaque_zero(start)
            if start > 1:
                acc = promotion.with_totals(self.for_remainder[1], warpgroup, acc, softmax.rescale_since(row_max))
            if stop < tile.steps:
                promotion.store(self.for_remainder[1], warpgroup, acc)
        return softmax, weights, acc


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
        LIFT: gl.constexpr = FLOAT16_LIFT if CONVERTS else 0.0
        state = (Softmax.start(consumer.score_fn.unit_log2, sink, len(epilogue.max_logits) > 0, LIFT), weights, acc)
        softmax, weights, acc = consumer.step(tile, work, step, (finished.steps > 1, tile.steps == 1), state, True)
        if step > 0:
            epilogue.write_output(finished, ping_pong.consumer, acc, (normaliser, unmultiplied, gain))
        if len(consumer.for_remainder) == 0:
            softmax, weights, acc = consumer.run(tile, work, step, 1, tile.steps, (softmax, weights, acc))
        else:
            softmax, weights, acc = consumer.run_with_promotion(tile, work, step, (softmax, weights, acc))
        step += gl.maximum(tile.steps, 1)
        normaliser, log_sum = softmax.finish()
        if consumer.score_fn.value_scale is not None:
            normaliser *= value_scale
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
                (_producer, (narrow, query, key, value, by_query, by_key, mask, score_fn, splits, scheduler)),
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
                (_producer, (pipelines, query, key, value, by_query, by_key, mask, score_fn, splits, scheduler)),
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
                (_producer, (pipelines, query, key, value, by_query, by_key, mask, score_fn, splits, scheduler)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
