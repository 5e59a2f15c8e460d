"""The ring's two directions. The backward one sends the keys round again, so that no device need keep them."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp

from jax_hopper.ops.attention import fused, merge, returns
from jax_hopper.ops.attention.passes import AttentionPasses
from jax_hopper.ops.ring.schedule import RingSchedule, travelling
from jax_hopper.ops.transforms import derivatives
from jax_hopper.ops.transforms.derivatives import Arrays
from jax_hopper.spec.attention import delta_error
from jax_hopper.spec.attention.delta_error import LOGIT_GRADS
from jax_hopper.spec.attention.params import (
    DQ_ACCUM,
    QKV,
    Cotangents,
    Inputs,
    Options,
    Outputs,
    Saved,
    has_remainder,
    split,
    unit,
)

_DEVICE = "device"

# With any largest scores.
type _Part = tuple[Saved, jax.Array | None]
type _Grads = dict[str, Any]
# The query's gradient so far, and those of the keys and values, which follow them round one step behind.
type _Carried = tuple[jax.Array, _Grads]


def forward(
    attend_part: Callable[..., Outputs],
    schedule: RingSchedule,
    options: Options,
    inputs: Inputs,
    device: jax.Array,
    with_remainder: bool = False,
) -> Outputs:
    def step(block: Inputs, _: None, arrival: int, __: int) -> tuple[_Part, None]:
        def work() -> _Part:
            outputs = attend_part(options, block, with_remainder=with_remainder)
            return Saved(outputs.output, *outputs[2:5]), outputs.max_logits

        def nothing(zeros: _Part) -> _Part:
            saved, max_logits = zeros
            return saved._replace(log_sums=saved.log_sums - jnp.inf), jax.tree.map(lambda x: x - jnp.inf, max_logits)

        return schedule.unless_idle(block, work, nothing) if arrival else work(), None

    def fold(parts: list[_Part]) -> _Part:
        max_logits = jax.tree.map(lambda *own: functools.reduce(jnp.maximum, own), *(x for _, x in parts))
        return _merged(unit(options, inputs), [saved for saved, _ in parts]), max_logits

    (mean, log_sums, shifts, _), max_logits = schedule.run(inputs, device, step, fold)[0]
    residual = (log_sums + shifts * unit(options, inputs)).astype(jnp.float32).swapaxes(-1, -2)
    output, remainder = split(mean, inputs.value.dtype) if with_remainder else (mean.astype(inputs.value.dtype), None)
    return Outputs(output, residual, log_sums, shifts, remainder, max_logits)


def _merged(unit: float, parts: list[Saved]) -> Saved:
    """Under the shift of the heaviest, which keeps huge scores as exact as they are on one device."""
    heaviest, shifts = parts[0].log_sums, parts[0].shifts
    for part in parts[1:]:
        is_heavier = part.log_sums + (part.shifts - shifts) * unit > heaviest
        heaviest, shifts = jnp.where(is_heavier, part.log_sums, heaviest), jnp.where(is_heavier, part.shifts, shifts)
    log_sums = [(part.log_sums + (part.shifts - shifts) * unit).swapaxes(-1, -2) for part in parts]
    output, log_sum = merge.combine([part.mean() for part in parts], log_sums)
    return Saved(output, log_sum.swapaxes(-1, -2), shifts)


def plain(
    attend_part: Callable[..., Outputs], schedule: RingSchedule, options: Options, inputs: Inputs, device: jax.Array
) -> Outputs:
    # JAX cannot transpose the tangent of a `cond` that `vmap` has made a `select`.
    schedule = dataclasses.replace(schedule, has_idle_steps=False)
    return forward(attend_part, schedule, options, inputs._replace(query=merge.widened(inputs.query)), device)


def attend(schedule: RingSchedule, options: Options, with_residual: bool, inputs: Inputs, device: jax.Array) -> Arrays:
    names = returns.names(options, with_residual)
    return derivatives.differentiable(_Passes(options, schedule), inputs.given() | {_DEVICE: device}, names)


@dataclasses.dataclass(frozen=True)
class _Passes(AttentionPasses):
    schedule: RingSchedule

    def outputs(self, arrays: Arrays, with_remainder: bool) -> Outputs:
        return forward(fused.forward, *self._unpacked(arrays), with_remainder)

    def gradients(self, arrays: Arrays, saved: Saved, cotangents: Cotangents, names: Collection[str]) -> Arrays:
        return _backward(*self._unpacked(arrays), saved, cotangents, names)

    def plain(self, arrays: Arrays) -> Outputs:
        return plain(fused.plain, *self._unpacked(arrays))

    def _unpacked(self, arrays: Arrays) -> tuple[RingSchedule, Options, Inputs, jax.Array]:
        inputs = Inputs.of({name: x for name, x in arrays.items() if name != _DEVICE})
        return self.schedule, self.options, inputs, arrays[_DEVICE]


def _backward(
    schedule: RingSchedule,
    options: Options,
    inputs: Inputs,
    device: jax.Array,
    saved: Saved,
    cotangents: Cotangents,
    names: Collection[str],
) -> _Grads:
    has_operand_grads = not options.operand_derivatives.keys().isdisjoint(names)
    is_measured = has_operand_grads and has_remainder(inputs)
    exact = _without_delta_error(schedule, options, inputs, device, saved, cotangents) if is_measured else cotangents

    def rounded(grads: _Grads) -> _Grads:
        return {name: x.astype(inputs.given()[name].dtype) for name, x in grads.items()}

    def step(block: Inputs, carried: _Carried | None, arrival: int, departure: int) -> tuple[_Grads, _Carried]:
        sums, following = carried or (None, None)

        def work() -> _Grads:
            return fused.backward(options, block, saved, exact, names, sums, is_last=not departure)

        may_rest = arrival and departure
        grads = schedule.unless_idle(block, work, lambda zeros: zeros | {DQ_ACCUM: sums}) if may_rest else work()
        own = {name: grads.pop(name) for name in travelling(inputs.given()) if name in grads}
        query_sums = grads.pop(DQ_ACCUM if departure else "query")
        following = _summed([schedule.send(following, arrival), own]) if following else own
        # Here, before the step's barrier, the rounding fuses with the last addition.
        return grads, (query_sums, following if departure else rounded(following))

    grads, (query_grad, following) = schedule.run(inputs, device, step, _summed)
    grads = delta_error.removed(grads | {"query": query_grad}, cotangents.residual_grad)
    return rounded(grads) | schedule.send(following, -schedule.distances[-1])


def _without_delta_error(
    schedule: RingSchedule, options: Options, inputs: Inputs, device: jax.Array, saved: Saved, cotangents: Cotangents
) -> Cotangents:
    """An entry that whole rows read would gather every row's error, and only a turn of the whole ring measures that."""

    def step(block: Inputs, _: None, arrival: int, __: int) -> tuple[_Grads, None]:
        def work() -> _Grads:
            # XLA drops the kernels of the other gradients.
            return {LOGIT_GRADS: fused.backward(options, block, saved, cotangents, (*QKV, LOGIT_GRADS))[LOGIT_GRADS]}

        return schedule.unless_idle(block, work) if arrival else work(), None

    sums, residual_grad = schedule.run(inputs, device, step, _summed)[0][LOGIT_GRADS], cotangents.residual_grad
    excess = delta_error.excess_of(sums, residual_grad).mT
    # Each `delta` has the residual's gradient taken from it, so lowering that adds the excess.
    return cotangents._replace(residual_grad=-excess if residual_grad is None else residual_grad - excess)


def _summed(parts: list[_Grads]) -> _Grads:
    return {name: functools.reduce(jnp.add, (merge.widened(x[name]) for x in parts if name in x)) for name in parts[0]}
