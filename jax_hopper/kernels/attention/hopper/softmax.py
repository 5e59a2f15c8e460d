"""The online softmax of a warpgroup's 64 rows."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jax_hopper.kernels.attention.scoring import LN2
from jax_hopper.kernels.hopper import fragments, ptx
from jax_hopper.kernels.hopper.aggregate import aggregate

# A row keeps its reference score until a weight would pass 2**8, which spares most rescaling of the output.
_HEADROOM = gl.constexpr(8.0)

# Beyond this exponent, rounding `reference * scale` would show in the weights, and in the end overflow them.
_HUGE = gl.constexpr(1024.0)


@aggregate
class Softmax:
    """A weight is `exp2((score - shift) * scale - offset)`, where `scale` is positive and includes log2(e).

    Normally the shift is zero, and one fused multiply-add gives the exponent. Rows with huge scores take their
    reference as the shift instead, which is exact at any magnitude.
    """

    scale: gl.tensor
    reference: gl.tensor
    offset: gl.tensor
    limit: gl.tensor  # A score above it needs the slow path.
    totals: gl.tensor  # Each thread's share of the sum of weights.
    unmultiplied: gl.tensor  # The part of that which meets no value: the sink's weight, and those that are dropped.

    @gluon.jit
    def start(scale: gl.tensor, sink: gl.tensor) -> "Softmax":
        """The sink is the first score, of weight one. At -inf that weight decays to zero in the first step."""
        reference = gl.full([fragments.ROWS], sink, gl.float32, fragments.PER_ROW)
        totals = gl.full([fragments.ROWS, 4], 0.25, gl.float32, fragments.QUADS)
        return Softmax(scale, reference, gl.zeros_like(reference), reference, totals, totals)

    @gluon.jit
    def shift(self) -> gl.tensor:
        return _split(self.reference, self.scale)[0]

    @gluon.jit
    def decay_since(self, reference: gl.tensor) -> gl.tensor:
        return gl.exp2((reference - _finite(self.reference)) * self.scale)

    @gluon.jit
    def _raised_to(self, peaks: gl.tensor, scores: gl.tensor) -> tuple["Softmax", gl.tensor, gl.tensor]:
        reference = gl.maximum(self.reference, gl.max(peaks, 1))
        shift, offset = _split(reference, self.scale)
        decay = gl.exp2((self.reference - _finite(reference)) * self.scale)
        limit = gl.where(shift == 0, reference + gl.fdiv(_HEADROOM, self.scale), float("-inf"))
        scores -= fragments.along_rows(shift, scores)
        totals, unmultiplied = self.totals * decay[:, None], self.unmultiplied * decay[:, None]
        return Softmax(self.scale, reference, offset, limit, totals, unmultiplied), scores, decay

    @gluon.jit
    def absorb(self, scores: gl.tensor, FIRST: gl.constexpr) -> tuple["Softmax", gl.tensor, gl.tensor, gl.tensor]:
        """Returns the new state, the weights, whether earlier weights of this warp have decayed, and by what."""
        peaks = fragments.thread_max(scores)
        state = self
        decay = gl.full_like(self.offset, 1.0)
        decayed = True if FIRST else ptx.any_in_warp(peaks > self.limit[:, None])
        if decayed:
            state, scores, decay = self._raised_to(peaks, scores)
        weights = gl.exp2(gl.fma(scores, self.scale, -fragments.along_rows(state.offset, scores)))
        totals = state.totals + fragments.thread_sum(weights)
        state = Softmax(self.scale, state.reference, state.offset, state.limit, totals, state.unmultiplied)
        return state, weights, decayed, decay

    @gluon.jit
    def drop(self, weights: gl.tensor, survives: gl.tensor) -> tuple["Softmax", gl.tensor]:
        unmultiplied = self.unmultiplied + fragments.thread_sum(gl.where(survives, 0.0, weights))
        state = Softmax(self.scale, self.reference, self.offset, self.limit, self.totals, unmultiplied)
        return state, gl.where(survives, weights, 0.0)

    @gluon.jit
    def finish(self) -> tuple[gl.tensor, gl.tensor]:
        """What normalises the output, and the natural log-sum-exp of the shifted scores: 0 and -inf if no key."""
        total = gl.sum(self.totals, 1)
        return gl.where(total == 0, 0.0, gl.fdiv(1.0, total)), (self.offset + ptx.log2(total)) * LN2


@gluon.jit
def _finite(reference: gl.tensor) -> gl.tensor:
    return gl.where(reference == float("-inf"), 0.0, reference)


@gluon.jit
def _split(reference: gl.tensor, scale: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The shift and the offset."""
    reference = _finite(reference)
    huge = gl.abs(reference * scale) > _HUGE
    return gl.where(huge, reference, 0.0), gl.where(huge, 0.0, reference * scale)
