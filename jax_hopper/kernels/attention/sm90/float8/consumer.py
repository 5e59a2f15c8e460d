"""A consumer warpgroup, which attends for 64 queries of each tile.

Float8 tensor cores keep only 14 bits of a sum. So each block's product starts afresh, and is added to the output in
float32 registers. That leaves none for a second product in flight, and the consumers overlap only with each other.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from jax_hopper.kernels.attention import score
from jax_hopper.kernels.attention.sm90.float8 import weights
from jax_hopper.kernels.attention.sm90.float8.values import KEYS, Transposed
from jax_hopper.kernels.attention.sm90.forward_epilogue import Epilogue, WorkTile
from jax_hopper.kernels.attention.sm90.forward_producer import HIDDEN, ForwardPipelines
from jax_hopper.kernels.attention.sm90.scores import (
    apply_mask,
    cannot_defer,
    defers_scale,
    drop,
    in_pieces,
    mod_operands,
)
from jax_hopper.kernels.attention.sm90.softmax import Softmax
from jax_hopper.kernels.common.strided import address
from jax_hopper.kernels.sm90 import fragments
from jax_hopper.kernels.sm90.aggregate import aggregate
from jax_hopper.kernels.sm90.ping_pong import PingPong

_K = gl.constexpr(32)  # Of one instruction.


@aggregate
class Consumer:
    pipelines: ForwardPipelines
    values: Transposed
    ping_pong: PingPong
    mask: gl.tuple
    score_fn: gl.tuple

    @gluon.jit
    def scale(self, tile: WorkTile) -> gl.tensor:
        scale = tile.scale.to(gl.float32, bitcast=True)
        if self.score_fn.query_scale is not None:
            rows = gl.minimum(tile.row + fragments.rows(), self.mask.rows - 1)
            scale *= gl.load(address(self.score_fn.query_scale, tile.batch, 0, rows, tile.head))
        return scale

    @gluon.jit
    def _products(self, work: gl.tensor, step: gl.tensor) -> gl.tensor:
        SIZE: gl.constexpr = (self.pipelines.size + _K - 1) // _K * _K
        queries = in_pieces(self.pipelines.queries.resident_tile(work, step), SIZE)
        keys = in_pieces(self.pipelines.keys.tile(step), SIZE)
        products = gl.zeros([fragments.ROWS, KEYS], gl.float32, fragments.layout(KEYS, _K))
        for at in gl.static_range(len(keys)):
            products = warpgroup_mma(queries[at], keys[at].permute((1, 0)), products, use_acc=at > 0, is_async=True)
        return gl.convert_layout(warpgroup_mma_wait(0, deps=[products]), fragments.layout(KEYS), assert_trivial=True)

    @gluon.jit
    def _scores(
        self, tile: WorkTile, scale: gl.tensor, block: gl.tuple, staged: gl.tuple, scores: gl.tensor
    ) -> gl.tensor:
        """From the products. They still lack any scale that is deferred."""
        (column, is_partial), (by_query, by_key) = block, staged
        if by_key.has("key_scale"):
            scores *= by_key.along_columns("key_scale")
        bias = 0.0
        if by_key.has("bias"):
            bias = by_key.along_columns("bias")
        elif self.score_fn.bias is not None:
            bias = score.load_bias(self.score_fn, tile.batch, tile.head, *fragments.coordinates(tile.row, column, KEYS))
        if self.score_fn.mod is not None:
            WINDOW: gl.constexpr = ((self.ping_pong.consumers - self.ping_pong.consumer) * fragments.ROWS, 1, 1)
            corner = (tile.batch, tile.head, tile.row, column)
            operands = mod_operands(self.score_fn.mod, self.mask, corner, staged, WINDOW, scores)
            scores = score.with_mod(self.score_fn, fragments.along_rows(scale, scores), scores, bias, operands)[0]
        elif cannot_defer(self.score_fn, scale) if defers_scale(self.score_fn) else True:
            scores = score.apply(self.score_fn, fragments.along_rows(scale, scores), scores, bias)[0]
        if is_partial:
            row = gl.where(is_partial == HIDDEN, self.mask.rows, tile.row) if self.pipelines.is_split else tile.row
            scores = apply_mask(self.mask, (tile.batch, tile.head, row, column), by_query, by_key, scores)
        return scores

    @gluon.jit
    def step(self, tile: WorkTile, scale: gl.tensor, place: gl.tuple, softmax: Softmax, acc: gl.tuple) -> gl.tuple:
        """`acc` is the output in parts, times `weights.TOP`."""
        pipelines, (work, step, is_last) = self.pipelines, place
        by_query, by_key = pipelines.by_query.at(pipelines.queries.stage(work)), pipelines.by_key_at(step)
        # The sum of weights that have been changed is not the softmax's denominator.
        SUMS_PRODUCT: gl.constexpr = self.score_fn.dropout is None and not by_key.has("value_scale")
        pipelines.keys.consumer_wait(step)
        block = pipelines.keys.metadata(step, 0), pipelines.keys.metadata(step, 1)
        products = self._products(work, step)
        pipelines.keys.consumer_release(step)
        if len(by_query.buffers) == 0:
            pipelines.queries.consumer_release(work, is_last)

        self.ping_pong.wait()
        scores = self._scores(tile, scale, block, (by_query, by_key), products)
        deferred = gl.where(cannot_defer(self.score_fn, scale), 1.0, scale) if defers_scale(self.score_fn) else 1.0
        thread_maxes = fragments.thread_max(scores)
        if SUMS_PRODUCT:
            maxes = gl.max(thread_maxes, 1)
            words = weights.from_scores(scores, maxes, softmax.unit_log2 * deferred)
            thread_maxes = score.multiply_add(thread_maxes, fragments.along_rows(deferred, thread_maxes), 0.0)
            softmax, top, needs_rescale, rescale = softmax.weigh(thread_maxes, score.multiply_add(maxes, deferred, 0.0))
        else:
            softmax, exact, needs_rescale, rescale = softmax.update(scores, thread_maxes, deferred, False, False)
            if self.score_fn.dropout is not None:
                noise = by_query.along_rows("query_noise", scores), by_key.along_columns("key_noise")
                exact = drop(self.score_fn.dropout, noise, exact, 0.0)
            if by_key.has("value_scale"):
                exact *= by_key.along_columns("value_scale")
            words, top = weights.rounded(exact)
        self.ping_pong.arrive()
        if len(by_query.buffers) + len(by_key.buffers) > 0:
            # A release does not wait for loads from shared memory, which TMA could then overtake.
            fence_async_shared()
        if len(by_query.buffers) > 0:
            pipelines.queries.consumer_release(work, is_last)
        if needs_rescale:
            acc = [part * fragments.along_rows(rescale, part) for part in acc]

        self.values.pipeline.consumer_wait(step + 1)
        added: gl.tuple = ()
        for at in gl.static_range(len(acc)):
            sums = self.values.product(
                step + 1, words, at * acc[0].shape[1], acc[0].shape[1], SUMS_PRODUCT and at == len(acc) - 1
            )
            if at == len(acc) - 1:
                self.values.pipeline.consumer_release(step + 1)
            added += (_add(acc[at], sums[0], fragments.along_rows(top, sums[0])),)
            if len(sums) > 1:
                row_sums = fragments.thread_max(sums[1])
                softmax = softmax.plus(row_sums * top[:, None] * (1 / weights.TOP))
        return softmax, added


@gluon.jit
def _add(acc: gl.tensor, sums: gl.tensor, factors: gl.tensor) -> gl.tensor:
    """Unlike `fma`, it cannot sink below the next product, which needs the registers of `sums`."""
    return gl.inline_asm_elementwise(
        "fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [sums, factors, acc], gl.float32, False, 1
    )


@gluon.jit
def consumer(own: Consumer, epilogue: Epilogue) -> None:
    queries, ping_pong = own.pipelines.queries, own.ping_pong
    PART: gl.constexpr = own.pipelines.config.part_width
    HAS_SINKS: gl.constexpr = own.score_fn.sinks is not None
    step, work = gl.to_tensor(0), gl.to_tensor(ping_pong.consumer)
    ping_pong.start()
    # The first stage of values has only the first step's vectors.
    own.values.pipeline.consumer_wait(step)
    own.values.pipeline.consumer_release(step)
    queries.consumer_wait(work)
    while queries.metadata(work, 3) > 0:
        tile = WorkTile(*[queries.metadata(work, word) for word in (0, 1, 2, 3, 4)])
        sink = queries.metadata(work, 5).to(gl.float32, bitcast=True) if HAS_SINKS else float("-inf")
        gain = (1.0 if own.score_fn.dropout is None else own.score_fn.dropout.gain) / weights.TOP
        if own.score_fn.value_scale is not None:
            gain *= queries.metadata(work, 6 if HAS_SINKS else 5).to(gl.float32, bitcast=True)
        scale, softmax = (
            own.scale(tile),
            Softmax.start(own.score_fn.unit_log2, sink, len(epilogue.max_logits) > 0).settled(),
        )
        acc: gl.tuple = ()
        for _ in gl.static_range(own.values.width // PART):
            acc += (fragments.zeros(PART),)
        for done in range(tile.steps):
            softmax, acc = own.step(tile, scale, (work, step + done, done == tile.steps - 1), softmax, acc)
        normaliser, log_sum = softmax.finish()
        for at in gl.static_range(len(acc)):
            epilogue.write_columns(tile, ping_pong.consumer, at * PART, acc[at], (normaliser * gain,))
        epilogue.write_statistics(tile, log_sum, softmax.shift(), softmax.largest)
        step, work = step + tile.steps, work + ping_pong.consumers
        queries.consumer_wait(work)
    ping_pong.finish()
    tma.store_wait(0)
