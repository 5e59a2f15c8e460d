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
from jax_hopper.kernels.common.strided import address
from jax_hopper.kernels.sm90 import fragments, pipeline, ptx
from jax_hopper.kernels.sm90.aggregate import aggregate

_K = gl.constexpr(32)  # Of one instruction.


@aggregate
class Consumer:
    pipelines: ForwardPipelines
    values: Transposed
    mask: gl.tuple
    score_fn: gl.tuple
    index: gl.constexpr
    count: gl.constexpr

    @gluon.jit
    def scale(self, tile: WorkTile) -> gl.tuple:
        """Also gives whether any row's cannot be deferred. Each warp looks at all rows, so that they branch alike."""
        scale = tile.scale.to(gl.float32, bitcast=True)
        every = scale
        if self.score_fn.query_scale is not None:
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
        products = warpgroup_mma_wait(0, deps=[started[0]])
        self.pipelines.keys.consumer_release(step)
        return gl.convert_layout(products, fragments.layout(KEYS), assert_trivial=True), started[1]

    @gluon.jit
    def _scores(self, tile: WorkTile, scaling: gl.tuple, staged: gl.tuple, ahead: gl.tuple) -> gl.tensor:
        """From the products. They still lack a scale that is deferred."""
        (scores, (column, is_partial)), (by_query, by_key), (scale, is_unusual) = ahead, staged, scaling
        if by_key.has("key_scale"):
            scores *= by_key.along_columns("key_scale")
        bias = 0.0
        if by_key.has("bias"):
            bias = by_key.along_columns("bias")
        elif self.score_fn.bias is not None:
            bias = score.load_bias(self.score_fn, tile.batch, tile.head, *fragments.coordinates(tile.row, column, KEYS))
        if self.score_fn.mod is not None:
            WINDOW: gl.constexpr = ((self.count - self.index) * fragments.ROWS, 1, 1)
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
        return scores

    @gluon.jit
    def step(self, tile: WorkTile, scaling: gl.tuple, place: gl.tuple, state: gl.tuple) -> gl.tuple:
        """`state` is the softmax, the output in parts and times `weights.TOP`, and this step's products and block."""
        pipelines, (work, step, is_last), (softmax, acc, ahead) = self.pipelines, place, state
        by_query, by_key = pipelines.by_query.at(pipelines.queries.stage(work)), pipelines.by_key_at(step)
        if len(by_query.buffers) == 0:
            pipelines.queries.consumer_release(work, is_last)
        scores = self._scores(tile, scaling, (by_query, by_key), ahead)
        deferred = gl.where(scaling[1], 1.0, scaling[0]) if defers_scale(self.score_fn) else gl.to_tensor(1.0)
        softmax, acc, scores, factor, maxes = _raised(softmax, acc, scores, deferred)
        next_work = work + gl.where(is_last, self.count, 0)
        if len(acc) == 1 and len(by_query.buffers) == 0:
            # So early, the first product can start while weights are still being made.
            self._wait_for_all(next_work, step + 1)
        # The sum of weights that have been changed is not the softmax's denominator.
        ARE_CHANGED: gl.constexpr = self.score_fn.dropout is not None or by_key.has("value_scale")
        if ARE_CHANGED:
            exact = gl.exp2(
                gl.fma(scores, fragments.along_rows(factor, scores), -fragments.along_rows(softmax.offset, scores))
            )
            softmax = softmax.plus(fragments.thread_sum(exact))
            if self.score_fn.dropout is not None:
                noise = by_query.along_rows("query_noise", scores), by_key.along_columns("key_noise")
                exact = drop(self.score_fn.dropout, noise, exact, 0.0)
            if by_key.has("value_scale"):
                exact *= by_key.along_columns("value_scale")
            words, top = weights.rounded(exact)
        else:
            words, top = weights.from_scores(scores, maxes, factor, softmax.offset)
        if len(by_query.buffers) + len(by_key.buffers) > 0:
            # A release does not wait for loads from shared memory, which TMA could then overtake.
            fence_async_shared()
        if len(by_query.buffers) > 0:
            pipelines.queries.consumer_release(work, is_last)
            if len(acc) == 1:
                self._wait_for_all(next_work, step + 1)
        return self._multiply(next_work, step + 1, (words, top), softmax, acc, not ARE_CHANGED)

    @gluon.jit
    def _wait_for_all(self, work: gl.tensor, step: gl.tensor) -> None:
        pipeline.wait_for_all((self.values.pipeline, self.pipelines.keys, self.pipelines.queries), (step, step, work))

    @gluon.jit
    def _multiply(
        self, work: gl.tensor, step: gl.tensor, block: gl.tuple, softmax: Softmax, acc: gl.tuple, SUMS: gl.constexpr
    ) -> gl.tuple:
        """The last step's weights by their values, and this step's queries by its keys.

        Two products are in flight. For an output in several parts, registers suffice only for two of those.
        """
        (words, top), values = block, self.values.pipeline
        PARTS: gl.constexpr = len(acc)
        if PARTS > 1:
            values.consumer_wait(step)
        running: gl.tuple = ()
        added: gl.tuple = ()
        for at in gl.static_range(PARTS):
            for part in gl.static_range(len(running), min(at + 2, PARTS)):
                running += (self.values.start_product(step, words, part, acc[0].shape[1], SUMS),)
            if PARTS == 1:
                started = self.start_scores(work, step)
            sums = warpgroup_mma_wait(0 if at == PARTS - 1 and at > 0 else 1, deps=running[at] + (words,))[:-1]
            if at == PARTS - 1:
                values.consumer_release(step)
            added += (_add(acc[at], sums[0], fragments.along_rows(top, sums[0])),)
            if len(sums) > 1:
                # Each thread of a quad has the whole sum.
                softmax = softmax.plus(fragments.thread_max(sums[1]) * (top * (0.25 / weights.TOP))[:, None])
        if PARTS > 1:
            # Only after the additions, which the assembler would otherwise move behind the product.
            pipeline.wait_for_all((self.pipelines.keys, self.pipelines.queries), (step, work))
            started = self.start_scores(work, step)
        return softmax, added, self.await_scores(step, started)


@gluon.jit
def _raised(softmax: Softmax, acc: gl.tuple, scores: gl.tensor, deferred: gl.tensor) -> gl.tuple:
    """The softmax and the output with room for these scores; then the scores, their factor and each row's largest.

    A weight is `exp2(score * factor - offset)`. All that is rare shares a branch, since jumping over one takes as
    long as 40 instructions.
    """
    maxes, factor = gl.max(fragments.thread_max(scores), 1), softmax.unit_log2 * deferred
    largest = score.multiply_add(maxes, deferred, 0.0)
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
    return gl.inline_asm_elementwise(
        "fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [sums, factors, acc], gl.float32, False, 1
    )


@gluon.jit
def consumer(own: Consumer, epilogue: Epilogue) -> None:
    queries = own.pipelines.queries
    PART: gl.constexpr = own.pipelines.config.part_width
    HAS_SINKS: gl.constexpr = own.score_fn.sinks is not None
    step, work = gl.to_tensor(0), gl.to_tensor(own.index)
    # The first stage of values has only the first step's vectors.
    own.values.pipeline.consumer_wait(step)
    own.values.pipeline.consumer_release(step)
    pipeline.wait_for_all((own.pipelines.keys, queries), (step, work))
    ahead = own.await_scores(step, own.start_scores(work, step))
    while queries.metadata(work, 3) > 0:
        sink = queries.metadata(work, 5).to(gl.float32, bitcast=True) if HAS_SINKS else float("-inf")
        gain = (1.0 if own.score_fn.dropout is None else own.score_fn.dropout.gain) / weights.TOP
        if own.score_fn.value_scale is not None:
            gain *= queries.metadata(work, 6 if HAS_SINKS else 5).to(gl.float32, bitcast=True)
        # The steps are loaded last, so that the release, which depends on them, follows every load.
        scale, batch, head, row, steps = [queries.metadata(work, word) for word in (4, 0, 1, 2, 3)]
        tile = WorkTile(batch, head, row, steps, scale)
        scaling, softmax = own.scale(tile), Softmax.start(own.score_fn.unit_log2, sink, len(epilogue.max_logits) > 0)
        # This gives the sink its weight, which without one is zero.
        softmax = softmax.raised_to(softmax.row_max)[0]
        acc: gl.tuple = ()
        for _ in gl.static_range(own.values.width // PART):
            acc += (fragments.zeros(PART),)
        for done in range(tile.steps):
            place = (work, step + done, done == tile.steps - 1)
            softmax, acc, ahead = own.step(tile, scaling, place, (softmax, acc, ahead))
        normaliser, log_sum = softmax.finish()
        for at in gl.static_range(len(acc)):
            epilogue.write_columns(tile, own.index, at * PART, acc[at], (normaliser * gain,))
        epilogue.write_statistics(tile, log_sum, softmax.shift(), softmax.largest)
        step, work = step + tile.steps, work + own.count
    tma.store_wait(0)
