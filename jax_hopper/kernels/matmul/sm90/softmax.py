"""The softmax epilogue. Each half of a tile gives its own `Partial`, and XLA combines them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from triton import cdiv
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jax_hopper.kernels.common import elementary
from jax_hopper.kernels.common.elementary import LOG2E
from jax_hopper.kernels.common.strided import Strided, address, strided
from jax_hopper.kernels.matmul.sm90.stages import OutputTile
from jax_hopper.kernels.matmul.sm90.stores import Stores
from jax_hopper.kernels.sm90 import fragments, ptx
from jax_hopper.kernels.sm90.aggregate import aggregate
from jax_hopper.spec.matmul.params import MatmulSpec
from jax_hopper.spec.matmul.softmax import Partial

# In place of the -inf of padding, where that would give NaN.
_LOWEST = gl.constexpr(-1e30)


class SoftmaxParams(NamedTuple):
    rows: int
    parts: int
    size: int
    softcap: tuple[float, float] | None  # And its inverse.
    by_row: tuple[Strided | None, ...]  # The labels, shifts, factors and entropy factors.
    with_moment: gl.constexpr


def arguments(spec: MatmulSpec, block_n: int) -> tuple[SoftmaxParams, dict[str, jax.ShapeDtypeStruct]]:
    """With the output for any partial results."""
    assert spec.softmax is not None
    (size, softcap, with_moment), (rows, columns) = spec.softmax[:3], spec.shape[-2:]
    by_row, parts = jax.tree.map(lambda x: strided(x.mT, spec.batch), spec.softmax[3:]), 2 * cdiv(columns, block_n)
    cap = None if softcap is None else (softcap, 1 / softcap)
    partials = jax.ShapeDtypeStruct((*spec.batch, 3 + with_moment, parts, rows), jnp.float32)
    outputs = {} if spec.softmax.labels is None else {"partials": partials}
    return SoftmaxParams(rows, parts, size, cap, by_row, gl.constexpr(with_moment)), outputs


def combined(partials: jax.Array) -> dict[str, jax.Array]:
    row_max, row_sum, label_logit, *moment = jnp.unstack(partials[..., None], axis=-4)
    parts = Partial(row_max, row_sum, moment[0] if moment else jnp.zeros_like(row_sum), label_logit)
    whole = parts.combined(lambda x: x.max(-3, keepdims=True), lambda terms: [x.sum(-3, keepdims=True) for x in terms])
    return whole._asdict()


@aggregate
class SoftmaxStores:
    """In place of `Stores`."""

    params: gl.tuple
    partials: gl.tuple  # A pointer, if they are wanted.
    stores: Stores  # They may have no target.
    columns: gl.constexpr

    @gluon.jit
    def prefetch(self) -> None:
        if len(self.stores.targets) > 0:
            self.stores.prefetch()

    @gluon.jit
    def load_operands(self, out: OutputTile, HALF: gl.constexpr) -> gl.tuple:
        rows = gl.minimum(out.row + fragments.rows(), self.params.rows - 1)
        values: gl.tuple = ()
        for index in gl.static_range(len(self.params.by_row)):
            if self.params.by_row[index] is None:
                values += (1.0,)
            else:
                values += (gl.load(gl.broadcast(address(self.params.by_row[index], out.batch, 0, 0, rows), rows)[0]),)
        return values

    @gluon.jit
    def write(self, out: OutputTile, HALF: gl.constexpr, sums: gl.tensor, operands: gl.tuple) -> None:
        labels, shifts, factors, entropy_factors = operands
        first, logits = out.column + HALF * self.columns, sums
        if self.params.softcap is not None:
            logits = self.params.softcap[0] * elementary.tanh(sums * self.params.softcap[1])
        if first + self.columns > self.params.size:
            zeros = gl.zeros([fragments.ROWS], gl.int32, fragments.PER_ROW)
            logits = fragments.keep(logits, fragments.columns_between(zeros, zeros + self.params.size - first))
        reference = shifts
        if len(self.partials) > 0:
            reference = gl.maximum(gl.max(fragments.thread_max(logits), 1), _LOWEST)
            label_logit = _at_column(logits, gl.where(labels < self.params.size, labels, -1) - first)
        shifted = logits - fragments.along_rows(reference, sums)
        terms, shifted = gl.exp2(shifted * LOG2E), gl.maximum(shifted, _LOWEST)
        if len(self.partials) > 0:
            partial: gl.tuple = (reference, gl.sum(fragments.thread_sum(terms), 1), label_logit)
            if self.params.with_moment:
                partial += (gl.sum(fragments.thread_sum(terms * shifted), 1),)
            self._store_partial(out, first, partial)
        if len(self.stores.targets) > 0:
            if len(self.partials) > 0:
                gl.static_assert(self.params.by_row[3] is None)
                factors *= gl.exp2((reference - shifts) * LOG2E)
            factors = fragments.along_rows(factors, sums)
            if self.params.by_row[3] is not None:
                factors += fragments.along_rows(entropy_factors, sums) * shifted
            if self.params.softcap is not None:
                tanh = logits * self.params.softcap[1]
                terms *= gl.maximum(1.0 - tanh * tanh, 0.0)
            self.stores.write(out, HALF, terms * factors, ((), ()))

    @gluon.jit
    def _store_partial(self, out: OutputTile, first: gl.tensor, partial: gl.tuple) -> None:
        rows = out.row + fragments.rows()
        for field in gl.static_range(len(partial)):
            part = (out.batch.to(gl.int64) * len(partial) + field) * self.params.parts + first // self.columns
            gl.store(self.partials[0] + part * self.params.rows + rows, partial[field], rows < self.params.rows)


@gluon.jit
def _at_column(logits: gl.tensor, column: gl.tensor) -> gl.tensor:
    """Each row's logit, or zero. Few warps have a label among their columns."""
    chosen, is_inside = gl.zeros_like(column).to(gl.float32), column.to(gl.uint32) < logits.shape[1]
    if ptx.any_in_warp(is_inside):
        kept = fragments.keep(logits, fragments.columns_between(column, column + 1))
        chosen = gl.where(is_inside, gl.max(fragments.thread_max(kept), 1), 0.0)
    return chosen
