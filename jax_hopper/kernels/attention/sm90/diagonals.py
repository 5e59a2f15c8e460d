"""The kernel that sums the logits' gradients along each diagonal, for what a `score_mod` learns by distance.

It runs twice. The first run sums each row, which measures the error in its `delta` and bounds the second's fixed point.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma_wait

from jax_hopper.kernels.attention import distances, score
from jax_hopper.kernels.attention.block_mask import BlockMask
from jax_hopper.kernels.attention.gradients.fixed_point import FULL_SCALE
from jax_hopper.kernels.attention.score import ScoreFunction
from jax_hopper.kernels.attention.sm90.config import DiagonalsConfig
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
# Zeros stand before and after those, and spread the quads over the banks.
_MARGIN, _QUAD_WORDS = map(gl.constexpr, (8, DiagonalsConfig.quad_words))
_WARP_BYTES = gl.constexpr(4 * 8 * _QUAD_WORDS.value)


@gluon.constexpr_function
def _trade_code(terms: tuple[str, ...], first_sum: int) -> str:
    """Of 64 columns. Lane `n` adds diagonals `n`, `n + 32` and `n + 64` to three of its sums."""
    code = " bar.warp.sync -1;"
    for group in range(9):
        for column, name in enumerate(("even", "odd")):
            upper = [terms[4 * group - 4 + column]] if group else []
            lower = [terms[4 * group + 2 + column]] if group < 8 else []
            code += f" {'add' if upper and lower else 'mov'}.f32 {name}, {', '.join(upper + lower)};"
        code += f" st.shared.v2.f32 [own+{32 * group}], {{even, odd}};"
    code += " bar.warp.sync -1;"
    # The loads have no conditions, so that all are under way at once.
    for run in range(3):
        total = f"sum{first_sum + run}"
        for quad in range(8):
            word = quad * _QUAD_WORDS.value + 32 * run + quad - 7
            code += (
                f" ld.shared.f32 term, [{'last' if run == 2 else 'first'}+{4 * word}]; add.f32 {total}, {total}, term;"
            )
    return code


@gluon.constexpr_function
def _add_diagonals_code(_: tuple[tuple[str, ...], ...], inputs: tuple[tuple[str, ...], ...]) -> str:
    """The quads trade their sums through shared memory, and each lane totals every 32nd diagonal."""
    terms, (scratch,), (offset,), (totals,), (inverse_bound,) = inputs
    sums = range(len(terms) // 16 + 1)
    code = (
        f"{{ .reg .b32 lane, base, own, first, last; .reg .f32 even, odd, term, sum<{len(sums)}>; .reg .b64 fixed;"
        f" .reg .pred on; mov.b32 lane, %laneid; add.u32 base, {scratch}, {offset}; shr.u32 own, lane, 2;"
        f" mad.lo.u32 own, own, {4 * _QUAD_WORDS.value - 32}, base; mad.lo.u32 own, lane, 8, own;"
        " mad.lo.u32 first, lane, 4, base; min.u32 last, lane, 15; mad.lo.u32 last, last, 4, base;"
    )
    code += "".join(f" mov.f32 sum{at}, 0f80000000;" for at in sums)
    code += "".join(_trade_code(terms[at : at + 32], at // 16) for at in range(0, len(terms), 32))
    for at in sums:
        code += (
            f" setp.ne.f32 on, sum{at}, 0f00000000; mul.f32 term, sum{at}, {inverse_bound};"
            f" mul.f32 term, term, {FULL_SCALE.value:.1f}; cvt.rzi.s64.f32 fixed, term;"
            f" @on red.relaxed.gpu.global.add.u64 [{totals}+{256 * at}], fixed;"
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
    def _terms(self, tile: gl.tuple, step: gl.tensor, queries: gl.tuple) -> tuple[gl.tensor, gl.tensor]:
        """The block's first key, and its logits' gradients."""
        keys, values = self.pipelines.keys, self.pipelines.values
        work, batch, head, row, scale, offsets, deltas, is_slow = tile
        keys.consumer_wait(step)
        values.consumer_wait(step)
        column, is_partial, bias = keys.metadata(step, 0), keys.metadata(step, 1), 0.0
        if self.score_fn.bias is not None and self.score_fn.bias.array is not None:
            bias = score.load_bias(self.score_fn, batch, head, *fragments.coordinates(row, column, self.config.block_n))
        self.ping_pong.wait()
        products = start_product(queries, keys.tile(step), self.config.key_size)
        output_grads = in_pieces(self.pipelines.queries.resident_tile(work, step, 1), self.config.key_size)
        dp = start_product(output_grads, values.tile(step), self.config.key_size)
        self.ping_pong.arrive()

        by_query = self.pipelines.by_query.at(self.ping_pong.consumer)
        by_key, corner = self.pipelines.by_key.at(values.stage(step)), (batch, head, row, column)
        if by_key.has("bias"):
            bias = by_key.along_columns("bias")
        WINDOW: gl.constexpr = ((2 - self.ping_pong.consumer) * fragments.ROWS, 1, 1)
        like = fragments.zeros(self.config.block_n)
        operands = mod_operands(self.score_fn.mod, self.mask, corner, (by_query, by_key), WINDOW, like)
        products = warpgroup_mma_wait(product_count(self.config.key_size), deps=[products])
        keys.consumer_release(step)
        scores = score.with_mod(self.score_fn, scale, products, bias, operands)[0]
        offsets, deltas = [fragments.along_rows(x, scores) for x in (offsets, deltas)]
        dp = warpgroup_mma_wait(0, deps=[dp])
        if is_partial | is_slow:
            if is_partial:
                scores = apply_mask(self.mask, corner, by_query, by_key, scores)
            # For a query past the end, the function may give NaN.
            scores = gl.where(offsets == float("inf"), float("-inf"), scores - by_query.along_rows("shifts", scores))
            # Padding may hold NaN.
            dp = gl.where(scores == float("-inf"), 0.0, dp)
        if self.score_fn.dropout is not None:
            noise = by_query.along_rows("query_noise", scores), by_key.along_columns("key_noise")
            dp = drop(self.score_fn.dropout, noise, dp * self.score_fn.dropout.gain, 0.0)
        # A release does not wait for loads from shared memory, which TMA could then overtake.
        fence_async_shared()
        values.consumer_release(step)
        return column, gl.exp2(gl.fma(scores, self.score_fn.unit_log2, -offsets)) * (dp - deltas)

    @gluon.jit
    def _add_diagonals(self, first: gl.tensor, inverse_bound: gl.tensor, terms: gl.tensor) -> None:
        """`first` points to the total for the corner of the terms."""
        thread = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
        offset = (4 * self.ping_pong.consumer + thread // 32) * _WARP_BYTES + 4 * _MARGIN
        totals = first + (thread % 32 - thread // 32 * 16 - 15)
        arguments = (terms, self.by_distance[3], offset, totals, inverse_bound)
        gl.inline_asm(_add_diagonals_code, ("f", "r", "r", "l", "f"), arguments)

    @gluon.jit
    def run_tile(self, work: gl.tensor, first_step: gl.tensor, steps: gl.tensor) -> None:
        pipeline, by_query = self.pipelines.queries, self.pipelines.by_query.at(self.ping_pong.consumer)
        batch, head, row = [pipeline.metadata(work, word) for word in (1, 2, 3)]
        batch_head, rows = batch.to(gl.int64) * self.heads + head, row + fragments.rows()
        offsets = gl.where(rows < self.mask.rows, by_query.per_row("offsets"), float("inf"))
        tile: gl.tuple = (work, batch, head, row, score.scale_of(self.score_fn, batch))
        # Rows that see nothing or have a shift are rare, and put every step on the slow path.
        is_slow = gl.max(((offsets == float("inf")) | (by_query.per_row("shifts") != 0)).to(gl.int32))
        tile += (offsets, by_query.per_row("deltas"), is_slow)
        # There are no registers for the output's gradients too.
        pieces = in_pieces(pipeline.tile(work), self.config.key_size)
        held = [piece.load(fragments.lhs_layout(self.config.block_n)) for piece in pieces]
        if len(self.by_row) > 0:
            term_sums = gl.zeros([fragments.ROWS, 4], gl.float32, fragments.QUADS)
            size_sums = term_sums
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
        scratch = gl.allocate_shared_memory(gl.float32, [8 * _WARP_BYTES // 512, 128], LAYOUT)
        for row in range(scratch.shape[0]):
            scratch.index(row).store(gl.zeros([128], gl.float32, gl.BlockedLayout([1], [32], [4], [0])))
        by_distance = (totals, entries, bounds, scratch)
    heads, scheduler = operands.query[0].descriptor.shape[1], TileScheduler(*schedule)
    first = Consumer(pipelines, PingPong(0, 2, True), mask, score_fn, heads, by_row, by_distance, CONFIG)
    second = Consumer(pipelines, PingPong(1, 2, True), mask, score_fn, heads, by_row, by_distance, CONFIG)
    gl.warp_specialize(
        [(_consumer, (first,)), (_consumer, (second,)), (producer, (pipelines, operands, mask, scheduler, CONFIG))],
        [4, 1],
        [232, 40],
    )
