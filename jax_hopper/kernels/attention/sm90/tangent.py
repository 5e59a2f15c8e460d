"""The tangent kernel. One producer warp loads, and each consumer warpgroup takes 64 queries of a tile.

A step has five products to one softmax, so two consumers keep the tensor cores busy with no overlap of their own.
Each operand comes as a tuple of itself and, unless that is zero, its tangent.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from jax_hopper.kernels.attention import score, tangents
from jax_hopper.kernels.attention.block_mask import BlockMask
from jax_hopper.kernels.attention.score import ScoreFunction
from jax_hopper.kernels.attention.sm90.operands import Dense
from jax_hopper.kernels.attention.sm90.query_producer import Operands, QueryPipelines, producer
from jax_hopper.kernels.attention.sm90.scores import apply_mask, drop, in_pieces, start_product
from jax_hopper.kernels.attention.tangents import TangentParams
from jax_hopper.kernels.sm90 import fragments, ptx
from jax_hopper.kernels.sm90.aggregate import aggregate
from jax_hopper.kernels.sm90.tile_scheduler import TileScheduler


@aggregate
class Consumer:
    pipelines: QueryPipelines
    mask: gl.tuple
    score_fn: gl.tuple
    params: gl.tuple
    outputs: gl.tuple  # The saved output and its remainder, each a `Dense`.
    output_tangent: Dense
    residual_tangent: gl.tensor
    config: gl.constexpr
    index: gl.constexpr

    @gluon.jit
    def queries(self, work: gl.tensor, step: gl.tensor) -> gl.tuple:
        """And their tangents, in pieces."""
        pieces: gl.tuple = ()
        for buffer in gl.static_range(len(self.pipelines.queries.buffers)):
            pieces += (in_pieces(self.pipelines.queries.resident_tile(work, step, buffer), self.config.key_size),)
        return pieces

    @gluon.jit
    def _products(self, work: gl.tensor, step: gl.tensor, held: gl.tuple) -> gl.tuple:
        """And their tangents. The assembler would copy registers that two running products read."""
        SIZE: gl.constexpr = self.config.key_size
        keys, queries = self.pipelines.keys, held if len(held) > 0 else self.queries(work, step)
        products = start_product(queries[0], keys.tile(step), SIZE)
        if len(keys.buffers) == 1:
            moved = start_product(queries[1], keys.tile(step), SIZE)
        else:
            moved = start_product(self.queries(work, step)[0], keys.tile(step, 1), SIZE)
            if len(queries) > 1:
                moved = start_product(queries[1], keys.tile(step), SIZE, moved)
        return warpgroup_mma_wait(0, deps=[products, moved])

    @gluon.jit
    def step(self, tile: gl.tuple, work: gl.tensor, step: gl.tensor, held: gl.tuple, state: gl.tuple) -> gl.tuple:
        """`state` is the two of `tangents.centred`, each thread's share of a row's sum of H, and the accumulator."""
        keys, values = self.pipelines.keys, self.pipelines.values
        batch, head, row, scale, offsets, shifts = tile
        centres, first_weights, row_sums, acc = state
        keys.consumer_wait(step)
        column, is_partial = keys.metadata(step, 0), keys.metadata(step, 1)
        place, bias = (batch, head) + fragments.coordinates(row, column, self.config.block_n), 0.0
        if self.score_fn.bias is not None and self.score_fn.bias.array is not None:
            bias = score.load_bias(self.score_fn, *place)
        products, moved = self._products(work, step, held)
        keys.consumer_release(step)

        values.consumer_wait(step)
        by_query, by_key = self.pipelines.by_query.at(self.index), self.pipelines.by_key.at(values.stage(step))
        if by_key.has("bias"):
            bias = by_key.along_columns("bias")
        scores, slope = score.apply(self.score_fn, scale, products, bias)
        if is_partial:
            scores = apply_mask(self.mask, (batch, head, row, column), by_query, by_key, scores)
        statistics = fragments.along_rows(offsets, scores), fragments.along_rows(shifts, scores)
        weights = score.weights(self.score_fn, scores, *statistics)
        moved = tangents.of_scores(self.params, place, scale, (products, moved), slope, weights)
        if ptx.any_in_warp(first_weights == 0):
            sums = [gl.sum(fragments.thread_sum(x), 1) for x in (weights, weights * moved)]
            centres, first_weights = tangents.centred(centres, first_weights, *sums)
        DTYPE: gl.constexpr = values.buffers[0].dtype
        words = fragments.pack(weights * (moved - fragments.along_rows(centres, moved)), DTYPE)
        moved = fragments.widen(words, DTYPE)
        row_sums += fragments.thread_sum(moved)
        if self.score_fn.dropout is not None:
            noise = by_query.along_rows("query_noise", scores), by_key.along_columns("key_noise")
            weights, moved = [drop(self.score_fn.dropout, noise, x, 0.0) for x in (weights, moved)]
            words = fragments.pack(moved, DTYPE)

        lhs: gl.tuple = (fragments.as_lhs(words, values.tile(step)),)
        if len(values.buffers) > 1:
            lhs += (fragments.as_lhs(fragments.pack(weights, DTYPE), values.tile(step)),)
        for buffer in gl.static_range(len(lhs)):
            acc = warpgroup_mma(lhs[buffer], values.tile(step, buffer), acc, is_async=True)
        acc = warpgroup_mma_wait(0, deps=(acc,) + lhs)[0]
        values.consumer_release(step)
        return centres, first_weights, row_sums, acc

    @gluon.jit
    def epilogue(self, tile: gl.tuple, state: gl.tuple) -> None:
        batch, head, row, _, offsets, shifts = tile
        centres, _, row_sums, acc = state
        per_row = offsets, shifts, centres
        row_sums = tangents.with_sink(self.params, self.score_fn, (batch, head), per_row, gl.sum(row_sums, 1))
        rows, length = row + fragments.rows(), self.output_tangent.length
        places = (batch.to(gl.int64) * length + rows) * self.output_tangent.heads + head
        gl.store(self.residual_tangent + places, centres + row_sums, rows < length)
        self._write((batch, row, head), 0, acc * score.output_gain(self.score_fn, batch, head), row_sums)

    @gluon.jit
    def _write(self, place: gl.tuple, COLUMN: gl.constexpr, acc: gl.tensor, row_sums: gl.tensor) -> None:
        if acc.shape[1] > 128:
            left, right = fragments.halves(acc)
            self._write(place, COLUMN, left, row_sums)
            self._write(place, COLUMN + left.shape[1], right, row_sums)
        else:
            output, remainder = [x.load(*place, COLUMN, acc).to(gl.float32) for x in self.outputs]
            self.output_tangent.store(*place, COLUMN, acc - fragments.along_rows(row_sums, acc) * (output + remainder))


@gluon.jit
def _consumer(consumer: Consumer) -> None:
    CONFIG: gl.constexpr = consumer.config
    pipeline = consumer.pipelines.queries
    step, work = gl.to_tensor(0), gl.to_tensor(consumer.index)
    pipeline.consumer_wait(work)
    steps = pipeline.metadata(work, 0)
    while steps > 0:
        batch, head, row = [pipeline.metadata(work, word) for word in (1, 2, 3)]
        tile = (batch, head, row, score.scale_of(consumer.score_fn, batch))
        tile += tangents.statistics(consumer.params, batch, head, row + fragments.rows())
        held: gl.tuple = ()
        if CONFIG.holds_queries:
            LAYOUT: gl.constexpr = fragments.lhs_layout(CONFIG.block_n)
            held = [[piece.load(LAYOUT) for piece in pieces] for pieces in consumer.queries(work, step)]
        centres = gl.zeros([fragments.ROWS], gl.float32, fragments.PER_ROW)
        row_sums = gl.zeros([fragments.ROWS, 4], gl.float32, fragments.QUADS)
        state = centres, gl.zeros_like(centres), row_sums, fragments.zeros(CONFIG.value_width)
        for _ in range(steps):
            state = consumer.step(tile, work, step, held, state)
            step += 1
        pipeline.consumer_release(work)
        consumer.epilogue(tile, state)
        work += CONFIG.consumers
        pipeline.consumer_wait(work)
        steps = pipeline.metadata(work, 0)


@gluon.jit
def hopper_attention_tangent(
    operands: Operands,
    output: gl.tensor,
    remainder: gl.tensor,
    mask: BlockMask,
    score_fn: ScoreFunction,
    params: TangentParams,
    schedule: gl.tuple,
    output_tangent: gl.tensor,
    residual_tangent: gl.tensor,
    CONFIG: gl.constexpr,
) -> None:
    CONSUMERS: gl.constexpr = CONFIG.consumers
    pipelines = QueryPipelines.allocate(operands, CONFIG)
    heads, scheduler = operands.query[0].descriptor.shape[1], TileScheduler(*schedule)
    arrays = [Dense(x, mask.rows, heads, CONFIG.value_size) for x in (output, remainder, output_tangent)]
    first = Consumer(pipelines, mask, score_fn, params, arrays[:2], arrays[2], residual_tangent, CONFIG, 0)
    if CONSUMERS == 1:
        gl.warp_specialize(
            [(_consumer, (first,)), (producer, (pipelines, operands, mask, scheduler, CONFIG))], [1], [40]
        )
    else:
        second = Consumer(pipelines, mask, score_fn, params, arrays[:2], arrays[2], residual_tangent, CONFIG, 1)
        gl.warp_specialize(
            [
                (_consumer, (first,)),
                (_consumer, (second,)),
                (producer, (pipelines, operands, mask, scheduler, CONFIG)),
            ],
            [4, 1],
            [232, 40],
        )
