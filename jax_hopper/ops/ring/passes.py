"""The ring's two directions. The backward one sends the keys round again, so that no device need keep them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_hopper.kernels.attention import scale_grad
from jax_hopper.kernels.attention.problem import RUNNING_SUMS, Cotangents, Inputs, Options, Outputs, Saved, sum_to, unit
from jax_hopper.ops.attention import fused, merge
from jax_hopper.ops.attention.fused import Results
from jax_hopper.ops.ring.route import Route

type _Grads = dict[str, Any]
# The query's gradient so far, and those of the keys and values, which follow them round one step behind.
type _Cargo = tuple[jax.Array, _Grads]


def forward(
    attend_part: Callable[[Options, Inputs], Outputs], route: Route, options: Options, inputs: Inputs, device: jax.Array
) -> Outputs:
    def visit(block: Inputs, _: None, arrival: int, __: int) -> tuple[Saved, None]:
        def work() -> Saved:
            output, _, log_sums, shifts = attend_part(options, block._replace(sinks=None) if arrival else block)
            return Saved(output, log_sums, shifts)

        def nothing(zeros: Saved) -> Saved:
            return zeros._replace(log_sums=zeros.log_sums - jnp.inf)

        return route.unless_idle(block, work, nothing) if arrival else work(), None

    (output, log_sums, shifts), _ = route.travel(
        inputs, device, visit, functools.partial(_merged, unit(options, inputs))
    )
    residual = (log_sums + shifts * unit(options, inputs)).astype(jnp.float32).swapaxes(-1, -2)
    return Outputs(output.astype(inputs.value.dtype), residual, log_sums, shifts)


def _merged(unit: float, parts: list[Saved]) -> Saved:
    """Under the shift of the heaviest, which keeps huge scores as exact as they are on one device."""
    _, heaviest, shifts = parts[0]
    for part in parts[1:]:
        is_heavier = part.log_sums + (part.shifts - shifts) * unit > heaviest
        heaviest, shifts = jnp.where(is_heavier, part.log_sums, heaviest), jnp.where(is_heavier, part.shifts, shifts)
    log_sums = [(part.log_sums + (part.shifts - shifts) * unit).swapaxes(-1, -2) for part in parts]
    output, log_sum = merge.combine([merge.widened(part.output) for part in parts], log_sums)
    return Saved(output, log_sum.swapaxes(-1, -2), shifts)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def attend(route: Route, options: Options, with_residual: bool, inputs: Inputs, device: jax.Array) -> Results:
    return _attend_and_save(route, options, with_residual, inputs, device)[0]


def _attend_and_save(
    route: Route, options: Options, with_residual: bool, inputs: Inputs, device: jax.Array
) -> tuple[Results, Any]:
    results, saved = fused.keep(forward(fused.forward, route, options, inputs, device), with_residual)
    return results, (inputs, device, saved)


def _gradients(route: Route, options: Options, _: bool, kept: Any, cotangents: Results) -> tuple[Inputs, None]:
    inputs, device, saved = kept

    def rounded(grads: _Grads) -> _Grads:
        return {name: x.astype(getattr(inputs, name).dtype) for name, x in grads.items()}

    def visit(block: Inputs, cargo: _Cargo | None, arrival: int, departure: int) -> tuple[_Grads, _Cargo]:
        sums, following = cargo or (None, None)

        def work() -> _Grads:
            own = block._replace(sinks=None) if arrival else block
            return fused.backward(options, own, saved, Cotangents(*cotangents), sums, is_last=not departure)

        may_rest = arrival and departure
        grads = route.unless_idle(block, work, lambda zeros: zeros | {RUNNING_SUMS: sums}) if may_rest else work()
        own = {name: grads.pop(name) for name in ("key", "value")}
        query_sums = grads.pop(RUNNING_SUMS if departure else "query")
        following = _summed([route.send(following, arrival), own]) if following else own
        # Here, before the step's barrier, the rounding fuses with the last addition.
        return grads, (query_sums, following if departure else rounded(following))

    with route.bound():
        grads, (query_grad, following) = route.travel(inputs, device, visit, _summed)
        if inputs.scale is not None:
            surplus = scale_grad.surplus(grads.pop(scale_grad.ROW_SUMS), cotangents[1])
            grads["scale"] -= sum_to(surplus, jax.ShapeDtypeStruct(inputs.scale.shape, surplus.dtype))
        grads = rounded(grads) | route.send(following, -route.distances[-1])
    return fused.placed(grads | {"query": query_grad}, inputs), None


def _summed(parts: list[_Grads]) -> _Grads:
    return {name: functools.reduce(jnp.add, (merge.widened(x[name]) for x in parts if name in x)) for name in parts[0]}


attend.defvjp(_attend_and_save, _gradients)
