"""The backward kernel's two consumers that recompute the weights P, transposed, and hold a tile's dK and dV."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from jax_hopper.kernels.attention import mods, score
from jax_hopper.kernels.attention.lookups import look_up
from jax_hopper.kernels.attention.sm90 import backward_pipelines as at
from jax_hopper.kernels.attention.sm90.backward_pipelines import BackwardPipelines
from jax_hopper.kernels.attention.sm90.operands import Dense
from jax_hopper.kernels.attention.sm90.scores import (
    apply_mask,
    defers_scale,
    drop,
    in_pieces,
    mod_operands,
    product_count,
    start_product,
)
from jax_hopper.kernels.attention.sm90.vectors import Staged
from jax_hopper.kernels.sm90 import fragments, ptx
from jax_hopper.kernels.sm90.aggregate import aggregate
from jax_hopper.kernels.sm90.ping_pong import PingPong
from jax_hopper.kernels.sm90.tiles import Tile

# Weights that wait for dP are float16, which adds little to dS's own rounding, and are raised to the top of its range.
_LIFT = gl.constexpr(2.0**14)


@gluon.jit
def _start_mma(packed: gl.tensor, rhs: "Tile", parts: gl.tuple, has_begun: gl.tensor) -> tuple[gl.tuple, gl.tuple]:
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
    """One of the two warpgroups that hold the key and value gradients, each for 64 keys.

    With `splits_keys`, each holds both for half of the tile. Otherwise, because a wide head leaves no registers for
    that, the first makes P and holds dV, and the second makes dS and holds dK.
    """

    pipelines: BackwardPipelines
    mask: gl.tuple
    score_fn: gl.tuple
    shifts: gl.tuple  # For a call that does not have them among its vectors.
    grads: gl.tuple  # Pointers to the value's and the key's.
    heads: gl.tensor
    config: gl.constexpr
    index: gl.constexpr
    ping_pong: PingPong
    in_registers: gl.tuple  # The pieces of the tile's keys and of its values, or none.

    @gluon.jit
    def _row(self) -> gl.constexpr:
        return self.index * fragments.ROWS * self.config.splits_keys

    @gluon.jit
    def _own(self, work: gl.tensor, step: gl.tensor, BUFFER: gl.constexpr) -> gl.tuple:
        """This warpgroup's keys or values, in pieces."""
        if len(self.in_registers[BUFFER]) > 0:
            return self.in_registers[BUFFER]
        else:
            rows = self.pipelines.kv.resident_tile(work, step, BUFFER).slice(self._row(), fragments.ROWS, 0)
            return in_pieces(rows, self.config.key_size if BUFFER == at.KEYS else self.config.value_size)

    @gluon.jit
    def _load(self, work: gl.tensor, BUFFER: gl.constexpr) -> gl.tuple:
        return [piece.load(fragments.lhs_layout(self.config.block_m)) for piece in self._own(work, work, BUFFER)]

    @gluon.jit
    def holding(self, work: gl.tensor, KEYS: gl.constexpr, VALUES: gl.constexpr) -> "Consumer":
        """With those of the tile in registers."""
        loaded = self._load(work, at.KEYS) if KEYS else (), self._load(work, at.VALUES) if VALUES else ()
        return Consumer(
            *(self.pipelines, self.mask, self.score_fn, self.shifts, self.grads, self.heads),
            *(self.config, self.index, self.ping_pong, loaded),
        )

    @gluon.jit
    def _vectors(self, step: gl.tensor) -> tuple[Staged, Staged]:
        """This warpgroup's, by key and by query."""
        stage = self.pipelines.qdo.stage(step)
        return self.pipelines.by_key.at(stage).rows(self._row()), self.pipelines.by_query.at(stage)

    @gluon.jit
    def _scale(self, work: gl.tensor) -> gl.tensor:
        return self.pipelines.kv.metadata(work, at.SCALE).to(gl.float32, bitcast=True)

    @gluon.jit
    def _corner(self, work: gl.tensor, step: gl.tensor) -> tuple[gl.tensor, gl.tensor, gl.tensor, gl.tensor]:
        """The batch, query head, first key and first query. Reading them anew is cheaper than keeping registers."""
        kv, qdo = self.pipelines.kv, self.pipelines.qdo
        row, column = kv.metadata(work, at.FIRST_KEY) + self._row(), qdo.metadata(step, at.FIRST_QUERY)
        return kv.metadata(work, at.BATCH), qdo.metadata(step, at.QUERY_HEAD), row, column

    @gluon.jit
    def _start_dp(self, work: gl.tensor, step: gl.tensor) -> gl.tensor:
        output_grads = self.pipelines.qdo.tile(step, at.OUTPUT_GRADS)
        return start_product(self._own(work, step, at.VALUES), output_grads, self.config.value_size)

    @gluon.jit
    def _softmax(self, work: gl.tensor, step: gl.tensor) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
        """P, the slope of the score function, and dP if `early_dp` starts it. It takes this consumer's turn."""
        qdo = self.pipelines.qdo
        by_key, by_query = self._vectors(step)
        needs_mask, is_slow = qdo.metadata(step, at.NEEDS_MASK), qdo.metadata(step, at.IS_SLOW)
        products = start_product(self._own(work, step, at.KEYS), qdo.tile(step, at.QUERIES), self.config.key_size)
        dp = self._start_dp(work, step) if self.config.early_dp else ()
        scale, bias = 1.0 if self.score_fn.is_product else self._scale(work), 0.0
        if self.score_fn.bias is not None and self.score_fn.bias.array is not None:
            batch, head, row, column = self._corner(work, step)
            rows, columns = fragments.coordinates(row, column, self.config.block_m)
            bias = score.load_bias(self.score_fn, batch, head, columns, rows)
        if by_key.has("bias"):
            bias = by_key.along_rows("bias", fragments.zeros(self.config.block_m))
        offsets = by_query.along_columns("offsets") if self.config.early_offsets else 0.0
        if self.score_fn.mod is not None:
            WINDOW: gl.constexpr = (self.config.block_m + self._row(), -1, self.config.ctas)
            corner, like = self._corner(work, step), fragments.zeros(self.config.block_m)
            operands = mod_operands(self.score_fn.mod, self.mask, corner, (by_key, by_query), WINDOW, like)
        scores = warpgroup_mma_wait(product_count(self.config.value_size) * self.config.early_dp, deps=[products])
        if self.score_fn.softcap is not None:
            self.ping_pong.wait()
        slope, unit_log2 = 1.0, self.score_fn.unit_log2
        if defers_scale(self.score_fn):
            unit_log2 = gl.where(is_slow != 0, unit_log2, unit_log2 * scale)
        elif self.score_fn.mod is None:
            scores, slope = score.apply(self.score_fn, scale, scores, bias)
        else:
            scores, unmodified, slope = score.with_mod(self.score_fn, scale, scores, bias, operands)
        if is_slow | needs_mask:
            if is_slow:
                if defers_scale(self.score_fn):
                    scores = score.apply(self.score_fn, scale, scores, bias)[0]
                if by_query.has("shifts"):
                    scores -= by_query.along_columns("shifts")
                else:
                    batch, head, row, column = self._corner(work, step)
                    columns = fragments.coordinates(row, column, self.config.block_m)[1]
                    scores -= look_up(self.shifts, batch, head, columns)
            if needs_mask:
                scores = apply_mask(self.mask, self._corner(work, step), by_key, by_query, scores)
        if self.score_fn.softcap is None:
            self.ping_pong.wait()
        offsets = offsets if self.config.early_offsets else by_query.along_columns("offsets")
        weights = gl.exp2(gl.fma(scores, unit_log2, -offsets))
        if self.score_fn.mod is not None:
            if self._has_any_slope():
                slope = mods.times_slope(self.score_fn.mod, operands, unmodified, weights, slope)
        return weights, slope, dp

    @gluon.jit
    def _has_any_slope(self) -> gl.constexpr:
        """Unlike a softcap's, which lies between 0 and 1."""
        return self.score_fn.mod is not None and self.score_fn.mod.slope is not None

    @gluon.jit
    def _drop(self, step: gl.tensor, kept: gl.tensor, dropped: gl.tensor) -> gl.tensor:
        by_key, by_query = self._vectors(step)
        noise = by_key.along_rows("key_noise", kept), by_query.along_columns("query_noise")
        return drop(self.score_fn.dropout, noise, kept, dropped)

    @gluon.jit
    def _deltas(self, step: gl.tensor) -> gl.tensor:
        return self._vectors(step)[1].along_columns("deltas")

    @gluon.jit
    def _ds(
        self, deltas: gl.tensor, weights: gl.tensor, kept: gl.tensor, dp: gl.tensor, UNIT: gl.constexpr
    ) -> gl.tensor:
        """`weights` and `kept` count in `UNIT`."""
        deltas *= UNIT
        if self.score_fn.dropout is None:
            return weights * (dp * UNIT - deltas)
        else:
            return gl.fma(kept, dp * (self.score_fn.dropout.gain * UNIT), -weights * deltas)

    @gluon.jit
    def _reuses_weights(self) -> gl.constexpr:
        """Whether the tile that is multiplied by dO also gives dS, for lack of registers."""
        IS_PLAIN: gl.constexpr = self.score_fn.softcap is None and self.score_fn.dropout is None
        return self.config.splits_keys & IS_PLAIN & (not self._has_any_slope())

    @gluon.jit
    def _is_lifted(self) -> gl.constexpr:
        return not (self._reuses_weights() | self._has_any_slope())

    @gluon.jit
    def _rounded_weights(self, work: gl.tensor, step: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
        """P after dropout; and what gives dS, which is P times the slope, negated where it is dropped."""
        weights, slope, _ = self._softmax(work, step)
        if self.score_fn.dropout is not None:
            weights = self._drop(step, weights, -weights)
        if self._is_lifted():
            factors = fragments.pack(weights * (slope * _LIFT), gl.float16)
        elif not self._reuses_weights():
            factors = fragments.pack(weights * slope, gl.bfloat16)
        kept = fragments.pack(weights, self.pipelines.ds.buffers[0].dtype, self.score_fn.dropout is not None)
        self.ping_pong.arrive()
        return kept, kept if self._reuses_weights() else factors

    @gluon.jit
    def _rounded_ds(self, deltas: gl.tensor, packed: gl.tensor, dp: gl.tensor) -> gl.tensor:
        DTYPE: gl.constexpr = self.pipelines.ds.buffers[0].dtype
        factors = fragments.widen(packed, gl.float16 if self._is_lifted() else DTYPE)
        weights = factors if self.score_fn.dropout is None else gl.abs(factors)
        ds = self._ds(deltas, weights, gl.maximum(factors, 0.0), dp, 1 / _LIFT if self._is_lifted() else 1.0)
        return fragments.pack(ds, DTYPE)

    @gluon.jit
    def _store(self, step: gl.tensor, packed: gl.tensor) -> None:
        ds = self.pipelines.ds
        fragments.store_words(ds.for_assembly(ds.tile(step, at.DS)), self._row(), packed, step)

    @gluon.jit
    def _commit_ds(self, step: gl.tensor, packed: gl.tensor) -> None:
        """Whichever warp comes next fences these stores, which would take long behind this warpgroup's `wgmma`."""
        self._store(step, packed)
        self.pipelines.stored.producer_commit(step)

    @gluon.jit
    def _step_for_both(self, work: gl.tensor, step: gl.tensor, acc: gl.tuple, has_begun: gl.tensor) -> gl.tuple:
        qdo = self.pipelines.qdo
        queries, output_grads = qdo.tile(step, at.QUERIES), qdo.tile(step, at.OUTPUT_GRADS)
        if self.config.early_dp:
            weights, slope, dp = self._softmax(work, step)
            kept = weights if self.score_fn.dropout is None else self._drop(step, weights, 0.0)
            ds = self._ds(self._deltas(step), weights, kept, warpgroup_mma_wait(0, deps=[dp]), 1.0) * slope
            ds, kept = fragments.pack(ds, queries.dtype), fragments.pack(kept, queries.dtype)
            self.ping_pong.arrive()
            started, held = _start_mma(kept, output_grads, acc[0], has_begun)
        else:
            # There are registers for dP only once P is rounded, and for only one such tile beside it.
            kept, factors = self._rounded_weights(work, step)
            if self._reuses_weights():
                dp = self._start_dp(work, step)
                started, held = _start_mma(kept, output_grads, acc[0], has_begun)
                deltas = self._deltas(step)
                dp = warpgroup_mma_wait(len(started), deps=[dp])
                if queries.dtype == gl.float16:
                    # Or the assembler widens them before that wait, where there are no registers for it.
                    factors |= ptx.opaque_zero(qdo.metadata(step, at.FIRST_QUERY))
            else:
                started, held = _start_mma(kept, output_grads, acc[0], has_begun)
                started, held = warpgroup_mma_wait(0, deps=started + held)[: len(started)], ()
                dp = warpgroup_mma_wait(0, deps=[self._start_dp(work, step)])
                deltas = self._deltas(step)
            ds = self._rounded_ds(deltas, factors, dp)
        dk, dk_held = _start_mma(ds, queries, acc[1], has_begun)
        self.pipelines.ds.producer_acquire(step)
        self._commit_ds(step, ds)
        done = warpgroup_mma_wait(0, deps=started + dk + held + dk_held)
        return done[: len(acc[0])], done[len(acc[0]) : len(acc[0]) + len(dk)]

    @gluon.jit
    def _step_for_values(self, work: gl.tensor, step: gl.tensor, dv: gl.tuple, has_begun: gl.tensor) -> gl.tuple:
        kept, factors = self._rounded_weights(work, step)
        self.pipelines.ds.producer_acquire(step)
        self._store(step, factors)
        self.pipelines.weights[0].producer_commit(step)
        started, held = _start_mma(kept, self.pipelines.qdo.tile(step, at.OUTPUT_GRADS), dv, has_begun)
        return warpgroup_mma_wait(0, deps=started + held)[: len(dv)]

    @gluon.jit
    def _step_for_keys(self, work: gl.tensor, step: gl.tensor, dk: gl.tuple, has_begun: gl.tensor) -> gl.tuple:
        pipelines = self.pipelines
        dp = self._start_dp(work, step)
        # The stage of `ds` is acquired, so `weights` needs no release.
        pipelines.weights[0].consumer_wait(step)
        factors = fragments.load_words(pipelines.ds.for_assembly(pipelines.ds.tile(step, at.DS)), step)
        dp = warpgroup_mma_wait(0, deps=[dp])
        ds = self._rounded_ds(self._deltas(step), factors, dp)
        self._commit_ds(step, ds)
        started, held = _start_mma(ds, pipelines.qdo.tile(step, at.QUERIES), dk, has_begun)
        return warpgroup_mma_wait(0, deps=started + held)[: len(dk)]

    @gluon.jit
    def step(self, work: gl.tensor, step: gl.tensor, acc: gl.tuple, has_begun: gl.tensor) -> gl.tuple:
        """`acc` holds dV and dK, each in parts. One that this consumer does not compute has none."""
        self.pipelines.qdo.consumer_wait(step)
        if self.config.splits_keys:
            acc = self._step_for_both(work, step, acc, has_begun)
        elif self.index == 0:
            acc = self._step_for_values(work, step, acc[0], has_begun), acc[1]
        else:
            acc = acc[0], self._step_for_keys(work, step, acc[1], has_begun)
        self.pipelines.qdo.consumer_release(step)
        return acc

    @gluon.jit
    def epilogue(self, work: gl.tensor, acc: gl.tuple) -> None:
        kv = self.pipelines.kv
        batch, head, row = kv.metadata(work, at.BATCH), kv.metadata(work, at.HEAD), kv.metadata(work, at.FIRST_KEY)
        factors = 1.0 if self.score_fn.dropout is None else self.score_fn.dropout.gain, self._scale(work)
        kv.consumer_release(work)
        SIZES: gl.constexpr = (self.config.value_size, self.config.key_size)
        for grad in gl.static_range(2):
            for part in gl.static_range(len(acc[grad])):
                array = Dense(self.grads[grad], self.mask.rows, self.heads, SIZES[grad])
                array.store(
                    batch, row + self._row(), head, part * acc[grad][0].shape[1], acc[grad][part] * factors[grad]
                )


@gluon.jit
def _zeros(SIZE: gl.constexpr, WIDTH: gl.constexpr) -> gl.tuple:
    """An accumulator's parts. In a CTA of 16 warps, the assembler takes none wider than 128."""
    if WIDTH <= 128:
        return (fragments.zeros(WIDTH),)
    else:
        return fragments.zeros(128), fragments.zeros(32 if SIZE <= 160 else 64 if SIZE <= 192 else 128)


@gluon.jit
def run(consumer: Consumer) -> None:
    CONFIG: gl.constexpr = consumer.config
    HOLDS_DV: gl.constexpr = CONFIG.splits_keys or consumer.index == 0
    HOLDS_DK: gl.constexpr = CONFIG.splits_keys or consumer.index == 1
    dv = _zeros(CONFIG.value_size, CONFIG.value_width) if HOLDS_DV else ()
    acc = dv, _zeros(CONFIG.key_size, CONFIG.key_width) if HOLDS_DK else ()
    step, work = gl.to_tensor(0), gl.to_tensor(0)
    consumer.pipelines.join()
    consumer.ping_pong.start()
    steps = consumer.pipelines.wait_for_tile(work)
    while steps > 0:
        gl.assume(steps > 0)
        for_tile = consumer.holding(work, CONFIG.holds_keys and HOLDS_DV, CONFIG.holds_values and HOLDS_DK)
        for done in range(steps):
            acc = for_tile.step(work, step, acc, done > 0)
            step += 1
        consumer.epilogue(work, acc)
        work += 1
        steps = consumer.pipelines.wait_for_tile(work)
    consumer.ping_pong.finish()
    consumer.pipelines.join()
