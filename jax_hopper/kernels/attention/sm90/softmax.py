"""The online softmax of a warpgroup's 64 rows."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jax_hopper.kernels.attention.score import LN2, multiply_add
from jax_hopper.kernels.sm90 import fragments, ptx
from jax_hopper.kernels.sm90.aggregate import aggregate

# `row_max` lags the true row max until a weight would pass 2**8, which spares most rescaling of the output.
_HEADROOM = gl.constexpr(8.0)
# Float16 weights that stand in for bfloat16 ones, or that scales will shrink, are lifted by this power of two.
# They may reach 2**15.
FLOAT16_LIFT = gl.constexpr(12.0)

# Beyond this exponent, rounding `row_max * unit_log2` would show in the weights, and in the end overflow them.
_HUGE = gl.constexpr(1024.0)


@aggregate
class Softmax:
    """A weight is `exp2((score - shift) * unit_log2 - offset)`, where `unit_log2` is positive.

    Normally the shift is zero, and one fused multiply-add gives the exponent. Rows with huge scores take their
    `row_max` as the shift instead, which is exact at any magnitude.
    """

    unit_log2: gl.tensor
    row_max: gl.tensor
    offset: gl.tensor
    limit: gl.tensor  # A score above it needs the slow path.
    row_sum: gl.tensor  # Each thread's share of it.
    unmultiplied: gl.tensor  # The part of that which meets no value: the sink's weight, and those that are dropped.
    largest: gl.tuple  # Each thread's share of the largest score, which no sink raises, if that is wanted.
    lift: gl.constexpr  # It is part of the offset.

    @gluon.jit
    def start(
        unit_log2: gl.tensor, sink: gl.tensor, WITH_LARGEST: gl.constexpr = False, LIFT: gl.constexpr = 0.0
    ) -> "Softmax":
        """The sink is the first score, of weight one. At -inf, the first step rescales that weight to zero."""
        row_max = gl.full([fragments.ROWS], sink, gl.float32, fragments.PER_ROW)
        row_sum = gl.full([fragments.ROWS, 4], 0.25 * 2.0**LIFT, gl.float32, fragments.QUADS)
        largest = (gl.full_like(row_sum, float("-inf")),) if WITH_LARGEST else ()
        return Softmax(unit_log2, row_max, gl.zeros_like(row_max), row_max, row_sum, row_sum, largest, LIFT)

    @gluon.jit
    def shift(self) -> gl.tensor:
        return _split(self.row_max, self.unit_log2)[0]

    @gluon.jit
    def rescale_since(self, row_max: gl.tensor) -> gl.tensor:
        return gl.exp2((row_max - _finite(self.row_max)) * self.unit_log2)

    @gluon.jit
    def _raised_to(self, thread_maxes: gl.tensor, IS_EXACT: gl.constexpr) -> tuple["Softmax", gl.tensor]:
        """Also gives what rescales earlier weights."""
        row_max = gl.maximum(self.row_max, gl.max(thread_maxes, 1))
        shift, offset = _split(row_max, self.unit_log2)
        rescale = gl.exp2((self.row_max - _finite(row_max)) * self.unit_log2)
        if self.lift > 0:
            offset -= self.lift
        ROOM: gl.constexpr = min(_HEADROOM, 15.0 - self.lift)
        limit = gl.where(shift == 0, row_max if IS_EXACT else row_max + gl.fdiv(ROOM, self.unit_log2), float("-inf"))
        row_sum, unmultiplied = self.row_sum * rescale[:, None], self.unmultiplied * rescale[:, None]
        return Softmax(self.unit_log2, row_max, offset, limit, row_sum, unmultiplied, self.largest, self.lift), rescale

    @gluon.jit
    def update(
        self, scores: gl.tensor, thread_maxes: gl.tensor, scale: gl.tensor, FIRST: gl.constexpr, IS_EXACT: gl.constexpr
    ) -> tuple["Softmax", gl.tensor, gl.tensor, gl.tensor]:
        """Returns the new state, the weights, whether this warp must rescale its earlier weights, and by what.

        The scores still lack their `scale`, which is positive and may be one for each row, unless it is None.
        A warp raises all its rows together. So a row depends on its neighbours, unless its max `IS_EXACT`.
        Quicker ways to a row max, such as comparing integers or retrying on overflow, lose on some kinds of data.
        """
        state, factor = self, self.unit_log2
        if scale is not None:
            thread_maxes = multiply_add(thread_maxes, fragments.along_rows(scale, thread_maxes), 0.0)
            scale = fragments.along_rows(scale, scores)
            factor *= scale
        rescale = gl.full_like(self.offset, 1.0)
        needs_rescale = True if FIRST else ptx.any_in_warp(thread_maxes > self.limit[:, None])
        if needs_rescale:
            state, rescale = self._raised_to(thread_maxes, IS_EXACT)
            shift = state.shift()
            if scale is None:
                scores -= fragments.along_rows(shift, scores)
            elif ptx.any_in_warp(shift != 0):
                scores = multiply_add(scores, scale, 0.0) - fragments.along_rows(shift, scores)
                factor = gl.broadcast(self.unit_log2, scale)[0]
        weights = gl.exp2(gl.fma(scores, factor, -fragments.along_rows(state.offset, scores)))
        row_sum = state.row_sum + fragments.thread_sum(weights)
        largest = [gl.maximum(x, thread_maxes) for x in self.largest]
        state = Softmax(
            self.unit_log2, state.row_max, state.offset, state.limit, row_sum, state.unmultiplied, largest, self.lift
        )
        return state, weights, needs_rescale, rescale

    # For a kernel that makes its own weights, these three stand for `update`.

    @gluon.jit
    def raised_to(self, maxes: gl.tensor) -> tuple["Softmax", gl.tensor]:
        return self._raised_to(maxes[:, None], False)

    @gluon.jit
    def noting(self, maxes: gl.tensor) -> "Softmax":
        largest = [gl.maximum(x, maxes[:, None]) for x in self.largest]
        return Softmax(
            self.unit_log2, self.row_max, self.offset, self.limit, self.row_sum, self.unmultiplied, largest, self.lift
        )

    @gluon.jit
    def plus(self, thread_sums: gl.tensor) -> "Softmax":
        row_sum = self.row_sum + thread_sums
        return Softmax(
            self.unit_log2, self.row_max, self.offset, self.limit, row_sum, self.unmultiplied, self.largest, self.lift
        )

    @gluon.jit
    def drop(self, weights: gl.tensor, kept: gl.tensor) -> "Softmax":
        unmultiplied = self.unmultiplied + (fragments.thread_sum(weights) - fragments.thread_sum(kept))
        return Softmax(
            self.unit_log2, self.row_max, self.offset, self.limit, self.row_sum, unmultiplied, self.largest, self.lift
        )

    @gluon.jit
    def finish(self) -> tuple[gl.tensor, gl.tensor]:
        """What normalises the output, and the natural log-sum-exp of the shifted scores: 0 and -inf if no key."""
        whole_sum = gl.sum(self.row_sum, 1)
        return gl.where(whole_sum == 0, 0.0, gl.fdiv(1.0, whole_sum)), (self.offset + ptx.log2(whole_sum)) * LN2


@gluon.jit
def _finite(row_max: gl.tensor) -> gl.tensor:
    return gl.where(row_max == float("-inf"), 0.0, row_max)


@gluon.jit
def _split(row_max: gl.tensor, unit_log2: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The shift and the offset."""
    row_max = _finite(row_max)
    huge = gl.abs(row_max * unit_log2) > _HUGE
    return gl.where(huge, row_max, 0.0), gl.where(huge, 0.0, row_max * unit_log2)
