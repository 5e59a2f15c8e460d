"""The kernel that sums the logits' gradients along each diagonal, for what a `score_mod` learns by distance.

It runs twice. The first run sums each row, which measures the error in its `delta` and bounds the second's fixed point.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma_wait

from jax_hopper.kernels.attention import distances, mods, score
from jax_hopper.kernels.attention.block_mask import BlockMask
from jax_hopper.kernels.attention.gradients.fixed_point import FULL_SCALE
from jax_hopper.kernels.attention.score import ScoreFunction
from jax_hopper.kernels.attention.sm90.query_producer import Operands, QueryPipelines, producer
from jax_hopper.kernels.attention.sm90.scores import (
    apply_mask,
    drop,
    in_pieces,
    mod_operands,
    product_count,
    start_product,
)
from jax_hopper.kernels.sm90 import fragments
from jax_hopper.kernels.sm90.aggregate import aggregate
from jax_hopper.kernels.sm90.ping_pong import PingPong
from jax_hopper.kernels.sm90.tile_scheduler import TileScheduler

# A warp's 16 rows of 64 columns lie on 79 diagonals. Each quad first adds its two rows, which leaves it 72 sums.
_QUAD_WORDS = gl.constexpr(72)
_WARP_BYTES = gl.constexpr(4 * 8 * _QUAD_WORDS.value)


@gluon.constexpr_function
def _add_diagonals_code(_: tuple[tuple[str, ...], ...], inputs: tuple[tuple[str, ...], ...]) -> str:
    """The quads trade their sums through shared memory, and lane `n` totals diagonals `n`, `n + 32` and `n + 64`."""
    terms, (scratch,), (offset,), (totals,), (inverse_bound,) = inputs
    code = (
        "{ .reg .b32 lane, first, place; .reg .f32 even, odd, sum, term; .reg .b64 fixed; .reg .pred on;"
        f" mov.b32 lane, %laneid; add.u32 first, {scratch}, {offset}; shr.u32 place, lane, 2;"
        f" mad.lo.u32 place, place, {4 * _QUAD_WORDS.value - 32}, first; mad.lo.u32 place, lane, 8, place;"
        " bar.warp.sync -1;"
    )
    for group in range(9):
        for column, name in enumerate(("even", "odd")):
            upper = [terms[4 * group - 4 + column]] if group else []
            lower = [terms[4 * group + 2 + column]] if group < 8 else []
            code += f" {'add' if upper and lower else 'mov'}.f32 {name}, {', '.join(upper + lower)};"
        code += f" st.shared.v2.f32 [place+{32 * group}], {{even, odd}};"
    code += " bar.warp.sync -1; mad.lo.u32 place, lane, 4, first;"
    for first in (0, 32, 64):
        code += " mov.f32 sum, 0f00000000;"
        for quad in range(8):
            word = first + quad - 7
            if word < 0:
                code += f" setp.ge.u32 on, lane, {-word};"
            elif word + 32 > _QUAD_WORDS.value:
                code += f" setp.lt.u32 on, lane, {_QUAD_WORDS.value - word};"
            guard = "" if 0 <= word <= _QUAD_WORDS.value - 32 else "@on"
            code += f" {guard} ld.shared.f32 term, [place+{4 * (quad * _QUAD_WORDS.value + word)}];"
            code += f" {guard} add.f32 sum, sum, term;"
        code += (
            f" setp.ne.f32 on, sum, 0f00000000; mul.f32 sum, sum, {inverse_bound};"
            f" mul.f32 sum, sum, {FULL_SCALE.value:.1f}; cvt.rzi.s64.f32 fixed, sum;"
            f" @on red.relaxed.gpu.global.add.u64 [{totals}+{8 * first}], fixed;"
        )
    return code + " }"


@aggregate
class Consumer:
    pipelines: QueryPipelines
    ping_pong: PingPong
    mask: gl.tuple
    score_fn: gl.tuple
    heads: gl.tensor
    by_row: gl.tuple  # In the first run, pointers to the sums of the terms and of their absolute values.
    by_distance: gl.tuple  # In the second: the totals, how many a head has, each head's bound, and shared memory.
    config: gl.constexpr

    @gluon.jit
    def _terms(self, tile: gl.tuple, step: gl.tensor, held: gl.tuple) -> tuple[gl.tensor, gl.tensor]:
        """The block's first key, and its logits' gradients."""
        keys, values = self.pipelines.keys, self.pipelines.values
        batch, head, row, scale, offsets, shifts, deltas = tile
        keys.consumer_wait(step)
        values.consumer_wait(step)
        column, is_partial, bias = keys.metadata(step, 0), keys.metadata(step, 1), 0.0
        if self.score_fn.bias is not None and self.score_fn.bias.array is not None:
            bias = score.load_bias(self.score_fn, batch, head, *fragments.coordinates(row, column, self.config.block_n))
        self.ping_pong.wait()
        products = start_product(held[0], keys.tile(step), self.config.key_size)
        dp = start_product(held[1], values.tile(step), self.config.key_size)
        self.ping_pong.arrive()
        products = warpgroup_mma_wait(product_count(self.config.key_size), deps=[products])
        keys.consumer_release(step)

        by_query = self.pipelines.by_query.at(self.ping_pong.consumer)
        by_key, corner = self.pipelines.by_key.at(values.stage(step)), (batch, head, row, column)
        if by_key.has("bias"):
            bias = by_key.along_columns("bias")
        WINDOW: gl.constexpr = ((2 - self.ping_pong.consumer) * fragments.ROWS, 1, 1)
        operands = mod_operands(self.score_fn.mod, self.mask, corner, (by_query, by_key), WINDOW, products)
        scores = mods.applied(self.score_fn.mod, operands, score.apply(self.score_fn, scale, products, bias)[0])
        if is_partial:
            scores = apply_mask(self.mask, corner, by_query, by_key, scores)
        offsets, shifts, deltas = [fragments.along_rows(x, scores) for x in (offsets, shifts, deltas)]
        weights = score.weights(self.score_fn, scores, offsets, shifts)
        dp = warpgroup_mma_wait(0, deps=[dp])
        if self.score_fn.dropout is not None:
            noise = by_query.along_rows("query_noise", scores), by_key.along_columns("key_noise")
            dp = drop(self.score_fn.dropout, noise, dp * self.score_fn.dropout.gain, 0.0)
        # A release does not wait for loads from shared memory, which TMA could then overtake.
        fence_async_shared()
        values.consumer_release(step)
        # Padding may hold NaN, and the function may give it for a query past the end.
        return column, gl.where(weights > 0, weights * (dp - deltas), 0.0)

    @gluon.jit
    def _add_diagonals(self, first: gl.tensor, inverse_bound: gl.tensor, terms: gl.tensor) -> None:
        """`first` points to the total for the corner of the terms."""
        if terms.shape[1] > 64:
            left, right = fragments.halves(terms)
            self._add_diagonals(first, inverse_bound, left)
            self._add_diagonals(first + left.shape[1], inverse_bound, right)
        else:
            thread = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
            offset = (4 * self.ping_pong.consumer + thread // 32) * _WARP_BYTES
            totals = first + (thread % 32 - thread // 32 * 16 - 15)
            arguments = (terms, self.by_distance[3], offset, totals, inverse_bound)
            gl.inline_asm(_add_diagonals_code, ("f", "r", "r", "l", "f"), arguments)

    @gluon.jit
    def run_tile(self, work: gl.tensor, first_step: gl.tensor, steps: gl.tensor) -> None:
        pipeline, by_query = self.pipelines.queries, self.pipelines.by_query.at(self.ping_pong.consumer)
        batch, head, row = [pipeline.metadata(work, word) for word in (1, 2, 3)]
        batch_head, rows = batch.to(gl.int64) * self.heads + head, row + fragments.rows()
        offsets = gl.where(rows < self.mask.rows, by_query.per_row("offsets"), float("inf"))
        tile: gl.tuple = (batch, head, row, score.scale_of(self.score_fn, batch))
        tile += (offsets, by_query.per_row("shifts"), by_query.per_row("deltas"))
        held: gl.tuple = ()
        for buffer in gl.static_range(2):
            pieces = in_pieces(pipeline.tile(work, buffer), self.config.key_size)
            held += ([piece.load(fragments.lhs_layout(self.config.block_n)) for piece in pieces],)
        if len(self.by_row) > 0:
            term_sums = gl.zeros([fragments.ROWS, 4], gl.float32, fragments.QUADS)
            # The terms leave out a row of NaN, which still spoils the bound and so the gradient.
            size_sums = term_sums + gl.where(offsets == offsets, 0.0, offsets)[:, None]
            for step in range(first_step, first_step + steps):
                terms = self._terms(tile, step, held)[1]
                term_sums += fragments.thread_sum(terms)
                size_sums += fragments.thread_sum(gl.abs(terms))
            gl.store(self.by_row[0] + batch_head * self.mask.rows + rows, gl.sum(term_sums, 1), rows < self.mask.rows)
            gl.store(self.by_row[1] + batch_head * self.mask.rows + rows, gl.sum(size_sums, 1), rows < self.mask.rows)
        else:
            totals = self.by_distance[0].to(gl.pointer_type(gl.int64)) + batch_head * self.by_distance[1]
            totals += distances.origin(self.mask.rows) - row
            inverse_bound = 1.0 / gl.load(self.by_distance[2] + batch_head)
            for step in range(first_step, first_step + steps):
                column, terms = self._terms(tile, step, held)
                self._add_diagonals(totals + column, inverse_bound, terms)


@gluon.jit
def _consumer(consumer: Consumer) -> None:
    pipeline = consumer.pipelines.queries
    step, work = gl.to_tensor(0), gl.to_tensor(consumer.ping_pong.consumer)
    consumer.ping_pong.start()
    pipeline.consumer_wait(work)
    steps = pipeline.metadata(work, 0)
    while steps > 0:
        consumer.run_tile(work, step, steps)
        pipeline.consumer_release(work)
        step, work = step + steps, work + 2
        pipeline.consumer_wait(work)
        steps = pipeline.metadata(work, 0)
    consumer.ping_pong.finish()


@gluon.jit
def hopper_attention_diagonal_sums(
    operands: Operands,
    mask: BlockMask,
    score_fn: ScoreFunction,
    schedule: gl.tuple,
    terms: gl.tensor,
    sizes: gl.tensor,
    totals: gl.tensor,
    entries: gl.tensor,
    bounds: gl.tensor,
    CONFIG: gl.constexpr,
) -> None:
    """The queries come with the output's gradients. The first run has no `totals`, and the second no `terms`."""
    pipelines = QueryPipelines.allocate(operands, CONFIG)
    by_row: gl.tuple = () if terms is None else (terms, sizes)
    by_distance: gl.tuple = ()
    if totals is not None:
        LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
        scratch = gl.allocate_shared_memory(gl.float32, [8 * _WARP_BYTES // 128, 32], LAYOUT)
        by_distance = (totals, entries, bounds, scratch)
    heads, scheduler = operands.query[0].descriptor.shape[1], TileScheduler(*schedule)
    first = Consumer(pipelines, PingPong(0, 2, True), mask, score_fn, heads, by_row, by_distance, CONFIG)
    second = Consumer(pipelines, PingPong(1, 2, True), mask, score_fn, heads, by_row, by_distance, CONFIG)
    gl.warp_specialize(
        [(_consumer, (first,)), (_consumer, (second,)), (producer, (pipelines, operands, mask, scheduler, CONFIG))],
        [4, 1],
        [232, 40],
    )
