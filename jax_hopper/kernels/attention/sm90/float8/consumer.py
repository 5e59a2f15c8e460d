"""A consumer warpgroup, which attends for 64 queries of each tile.

Float8 tensor cores keep only 14 bits of a sum. So each block's product starts afresh, and is added to the output in
float32 registers.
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
from jax_hopper.kernels.attention.sm90.vectors import Staged
from jax_hopper.kernels.common.strided import address
from jax_hopper.kernels.sm90 import fragments, pipeline, ptx
from jax_hopper.kernels.sm90.aggregate import aggregate
from jax_hopper.kernels.sm90.ping_pong import PingPong

_K = gl.constexpr(32)  # Of one instruction.


@aggregate
class Consumer:
    pipelines: ForwardPipelines
    values: Transposed
    mask: gl.tuple
    score_fn: gl.tuple
    ping_pong: PingPong

    @gluon.jit
    def _scale(self, tile: WorkTile) -> gl.tuple:
        """Also gives whether any row's cannot be deferred. Each warp looks at all rows, so that they branch alike."""
        scale = tile.scale.to(gl.float32, bitcast=True)
        every = scale
        # The producer has seen to a scale that all rows share.
        if self.score_fn.query_scale is not None and self.score_fn.query_scale.row_stride is not None:
            every *= self._query_scales(tile, gl.arange(0, fragments.ROWS, gl.BlockedLayout([2], [32], [4], [0])))
            scale *= self._query_scales(tile, fragments.rows())
        return scale, cannot_defer(self.score_fn, every)

    @gluon.jit
    def _query_scales(self, tile: WorkTile, rows: gl.tensor) -> gl.tensor:
        rows = gl.minimum(tile.row + rows, self.mask.rows - 1)
        return gl.load(address(self.score_fn.query_scale, tile.batch, 0, rows, tile.head))

    @gluon.jit
    def start_scores(self, work: gl.tensor, step: gl.tensor) -> gl.tuple:
        """Of stages that have been waited for. Also gives the block's first key, and whether it is partial."""
        SIZE: gl.constexpr = (self.pipelines.size + _K - 1) // _K * _K
        block = self.pipelines.keys.metadata(step, 0), self.pipelines.keys.metadata(step, 1)
        queries = in_pieces(self.pipelines.queries.resident_tile(work, step), SIZE)
        keys = in_pieces(self.pipelines.keys.tile(step), SIZE)
        products = gl.zeros([fragments.ROWS, KEYS], gl.float32, fragments.layout(KEYS, _K))
        for at in gl.static_range(len(keys)):
            products = warpgroup_mma(queries[at], keys[at].permute((1, 0)), products, use_acc=at > 0, is_async=True)
        return products, block

    @gluon.jit
    def await_scores(self, step: gl.tensor, started: gl.tuple) -> gl.tuple:
        """The products, their block, and each row's largest."""
        products = warpgroup_mma_wait(0, deps=[started[0]])
        self.pipelines.keys.consumer_release(step)
        products = gl.convert_layout(products, fragments.layout(KEYS), assert_trivial=True)
        return products, started[1], fragments.row_max_or_nan(products)

    @gluon.jit
    def _is_plain(self) -> gl.constexpr:
        """Whether the weights of a whole block follow from its products and their scale alone."""
        VECTORS: gl.constexpr = len(self.pipelines.by_query.buffers) + len(self.pipelines.by_key.buffers)
        IS_CHANGED: gl.constexpr = self.score_fn.softcap is not None or self.score_fn.mod is not None
        return VECTORS == 0 and self.score_fn.bias is None and not IS_CHANGED

    @gluon.jit
    def _scores(self, tile: WorkTile, scaling: gl.tuple, staged: gl.tuple, ahead: gl.tuple) -> gl.tuple:
        """From the products, and each row's largest. They still lack a scale that is deferred."""
        (scores, (column, is_partial), maxes), (by_query, by_key), (scale, is_unusual) = ahead, staged, scaling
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
        elif not defers_scale(self.score_fn):
            scores = score.apply(self.score_fn, fragments.along_rows(scale, scores), scores, bias)[0]
        if (is_partial != 0) | is_unusual:
            if is_unusual:
                scores = score.multiply_add(scores, fragments.along_rows(scale, scores), 0.0)
            row = gl.where(is_partial == HIDDEN, self.mask.rows, tile.row) if self.pipelines.is_split else tile.row
            scores = apply_mask(self.mask, (tile.batch, tile.head, row, column), by_query, by_key, scores)
            if self._is_plain():
                maxes = fragments.row_max_or_nan(scores)
        return scores, maxes if self._is_plain() else fragments.row_max_or_nan(scores)

    @gluon.jit
    def run(self, tile: WorkTile, work: gl.tensor, step: gl.tensor, state: gl.tuple) -> gl.tuple:
        """`state` is the softmax, the output in parts and times `weights.TOP`, and what `await_scores` last gave."""
        pipelines, (softmax, acc, ahead), last = self.pipelines, state, step + tile.steps - 1
        scale, is_unusual = self._scale(tile)
        deferred = gl.where(is_unusual, 1.0, scale) if defers_scale(self.score_fn) else gl.to_tensor(1.0)
        while step <= last:
            by_query, by_key = pipelines.by_query.at(pipelines.queries.stage(work)), pipelines.by_key_at(step)
            if len(by_query.buffers) == 0:
                pipelines.queries.consumer_release(work, step == last)
            scores, maxes = self._scores(tile, (scale, is_unusual), (by_query, by_key), ahead)
            softmax, acc, scores, factor, maxes = _raised(softmax, acc, scores, maxes, deferred)
            next_work = work + gl.where(step == last, self.ping_pong.consumers, 0)
            if len(by_query.buffers) == 0:
                # So early, the first product can start while weights are still being made.
                self._wait(next_work, step + 1, len(acc))
            if self._is_plain() and len(softmax.largest) == 0:
                limits, current = (last, is_unusual, deferred), (scores, ahead[1], maxes)
                step, softmax, acc, ahead = self._plain_steps(next_work, step, limits, factor, (softmax, acc, current))
            else:
                # The sum of weights that have been changed is not the softmax's denominator.
                ARE_CHANGED: gl.constexpr = self.score_fn.dropout is not None or by_key.has("value_scale")
                if ARE_CHANGED:
                    softmax, weighted = self._changed_weights(softmax, scores, factor, by_query, by_key)
                else:
                    weighted = weights.from_scores(scores, maxes, factor, softmax.offset)
                if len(by_query.buffers) + len(by_key.buffers) > 0:
                    # A release does not wait for loads from shared memory, which TMA could then overtake.
                    fence_async_shared()
                if len(by_query.buffers) > 0:
                    pipelines.queries.consumer_release(work, step == last)
                    self._wait(next_work, step + 1, len(acc))
                step += 1
                place = next_work, step, step > last
                softmax, acc, ahead = self._multiply(place, weighted, softmax, acc, not ARE_CHANGED)[:3]
        return softmax, acc, ahead

    @gluon.jit
    def _plain_steps(
        self, work: gl.tensor, step: gl.tensor, limits: gl.tuple, factor: gl.tensor, state: gl.tuple
    ) -> gl.tuple:
        """One step, and all that follow it and need nothing else of `run`, where each branch would take 30 cycles."""
        (last, is_unusual, deferred), (softmax, acc, ahead), goes_on = limits, state, gl.to_tensor(True)
        while goes_on:
            step += 1
            scores, block, maxes = ahead
            weighted = weights.from_scores(scores, maxes, factor, softmax.offset)
            softmax, acc, ahead, is_ready = self._multiply((work, step, step > last), weighted, softmax, acc, True)
            scores, block, maxes = ahead
            stops = (step >= last) | (block[1] != 0) | is_unusual | ~is_ready
            goes_on = not ptx.any_in_warp(stops | (score.multiply_add(maxes, deferred, 0.0) > softmax.limit))
        return step, softmax, acc, ahead

    @gluon.jit
    def _changed_weights(
        self, softmax: Softmax, scores: gl.tensor, factor: gl.tensor, by_query: Staged, by_key: Staged
    ) -> gl.tuple:
        offset = fragments.along_rows(softmax.offset, scores)
        exact = gl.exp2(gl.fma(scores, fragments.along_rows(factor, scores), -offset))
        softmax = softmax.plus(fragments.thread_sum(exact))
        if self.score_fn.dropout is not None:
            noise = by_query.along_rows("query_noise", scores), by_key.along_columns("key_noise")
            exact = drop(self.score_fn.dropout, noise, exact, 0.0)
        if by_key.has("value_scale"):
            exact *= by_key.along_columns("value_scale")
        return softmax, weights.rounded(exact)

    @gluon.jit
    def _wait(self, work: gl.tensor, step: gl.tensor, PARTS: gl.constexpr) -> None:
        """For the stages that `_multiply` needs at once."""
        values, keys, queries = self.values.pipeline, self.pipelines.keys, self.pipelines.queries
        if PARTS == 1:
            pipeline.wait_for_all((values, keys, queries), (step, step, work))
        else:
            pipeline.wait_for_all((values, keys), (step, step))

    @gluon.jit
    def _multiply(
        self, place: gl.tuple, block: gl.tuple, softmax: Softmax, acc: gl.tuple, SUMS: gl.constexpr
    ) -> gl.tuple:
        """The last step's weights by their values, and this step's queries by its keys.

        `place` is the tile's index, the step, and whether that starts the tile. Two products are in flight. For an
        output in several parts, registers suffice only for two of those. The last result is whether this thread may
        skip the next step's `_wait`, if that is in the same tile.
        """
        (work, step, starts_tile), (words, top), values, keys = place, block, self.values.pipeline, self.pipelines.keys
        PARTS: gl.constexpr = len(acc)
        running: gl.tuple = ()
        added: gl.tuple = ()
        self.ping_pong.wait()
        for at in gl.static_range(PARTS):
            for part in gl.static_range(len(running), min(at + 2, PARTS)):
                running += (self.values.start_product(step, words, part, acc[0].shape[1], SUMS),)
            if PARTS == 1:
                started = self.start_scores(work, step)
                self.ping_pong.arrive()
            sums = warpgroup_mma_wait(0 if at == PARTS - 1 and at > 0 else 1, deps=running[at] + (words,))[:-1]
            if at == PARTS - 1:
                values.consumer_release(step)
            if PARTS == 1:
                is_ready = values.peek(step + 1) & keys.peek(step + 1)
            added += (_add(acc[at], sums[0], top),)
            if len(sums) > 1:
                # Each thread of a quad has the whole sum.
                softmax = softmax.plus(fragments.thread_max(sums[1]) * (top * (0.25 / weights.TOP))[:, None])
        if PARTS > 1:
            # Only after the additions, which the assembler would otherwise move behind the product.
            self.pipelines.queries.consumer_wait_if(work, starts_tile)
            started = self.start_scores(work, step)
            self.ping_pong.arrive()
            is_ready = values.peek(step + 1) & keys.peek(step + 1)
        return softmax, added, self.await_scores(step, started), is_ready


@gluon.jit
def _raised(softmax: Softmax, acc: gl.tuple, scores: gl.tensor, maxes: gl.tensor, deferred: gl.tensor) -> gl.tuple:
    """The softmax and the output with room for these scores; then the scores, their factor and each row's largest.

    A weight is `exp2(score * factor - offset)`. All that is rare shares a branch, since jumping over one takes as
    long as 40 instructions.
    """
    factor, largest = softmax.unit_log2 * deferred, score.multiply_add(maxes, deferred, 0.0)
    if ptx.any_in_warp(largest > softmax.limit):
        softmax, rescale = softmax.raised_to(largest)
        acc = [part * fragments.along_rows(rescale, part) for part in acc]
        shift = softmax.shift()
        if ptx.any_in_warp(shift != 0):
            scores = score.multiply_add(scores, fragments.along_rows(deferred, scores), 0.0) - fragments.along_rows(
                shift, scores
            )
            maxes, factor = largest - shift, gl.broadcast(softmax.unit_log2, deferred)[0]
    return softmax.noting(largest), acc, scores, factor, maxes


@gluon.jit
def _add(acc: gl.tensor, sums: gl.tensor, factors: gl.tensor) -> gl.tensor:
    """Unlike `fma`, it cannot sink below the next product, which needs the registers of `sums`."""
    return gl.inline_asm(_adding_code, ("=f", "f", "f", "f"), (sums, factors, acc), acc.type)


@gluon.constexpr_function
def _adding_code(outputs: weights.Registers, inputs: weights.Registers) -> str:
    """Row by row, so that the factor is read from the registers less often."""
    (results,), (sums, factors, acc) = outputs, inputs
    places = sorted(range(len(results)), key=lambda at: at // 2 % 2)
    return "".join(f" fma.rn.f32 {results[at]}, {sums[at]}, {factors[at // 2 % 2]}, {acc[at]};" for at in places)


@gluon.jit
def consumer(own: Consumer, epilogue: Epilogue) -> None:
    queries, ping_pong = own.pipelines.queries, own.ping_pong
    PART: gl.constexpr = own.pipelines.config.part_width
    HAS_SINKS: gl.constexpr = own.score_fn.sinks is not None
    step, work = gl.to_tensor(0), gl.to_tensor(ping_pong.consumer)
    # The first stage of values has only the first step's vectors.
    own.values.pipeline.consumer_wait(step)
    own.values.pipeline.consumer_release(step)
    pipeline.wait_for_all((own.pipelines.keys, queries), (step, work))
    ahead = own.await_scores(step, own.start_scores(work, step))
    ping_pong.start()
    while queries.metadata(work, 3) > 0:
        sink = queries.metadata(work, 5).to(gl.float32, bitcast=True) if HAS_SINKS else float("-inf")
        gain = (1.0 if own.score_fn.dropout is None else own.score_fn.dropout.gain) / weights.TOP
        if own.score_fn.value_scale is not None:
            gain *= queries.metadata(work, 6 if HAS_SINKS else 5).to(gl.float32, bitcast=True)
        # The steps are loaded last, so that the release, which depends on them, follows every load.
        scale, batch, head, row, steps = [queries.metadata(work, word) for word in (4, 0, 1, 2, 3)]
        tile = WorkTile(batch, head, row, steps, scale)
        softmax = Softmax.start(own.score_fn.unit_log2, sink, len(epilogue.max_logits) > 0)
        # This gives the sink its weight, which without one is zero.
        softmax = softmax.raised_to(softmax.row_max)[0]
        acc: gl.tuple = ()
        for _ in gl.static_range(own.values.width // PART):
            acc += (fragments.zeros(PART),)
        softmax, acc, ahead = own.run(tile, work, step, (softmax, acc, ahead))
        normaliser, log_sum = softmax.finish()
        epilogue.write_columns(tile, ping_pong.consumer, 0, fragments.joined(acc), (normaliser * gain,))
        epilogue.write_statistics(tile, log_sum, softmax.shift(), softmax.largest)
        step, work = step + tile.steps, work + ping_pong.consumers
    ping_pong.finish()
    tma.store_wait(0)
