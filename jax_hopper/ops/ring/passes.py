"""The ring's two directions. The backward one sends the keys round again, so that no device need keep them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_hopper.kernels.attention.problem import Cotangents, Inputs, Options, Outputs, Saved, unit
from jax_hopper.ops.attention import fused, merge
from jax_hopper.ops.attention.fused import Results
from jax_hopper.ops.ring.route import Route

type _Grads = dict[str, jax.Array]


def forward(
    attend_part: Callable[[Options, Inputs], Outputs], route: Route, options: Options, inputs: Inputs, device: jax.Array
) -> Outputs:
    def part(block: Inputs) -> Saved:
        output, _, log_sums, shifts = attend_part(options, block)
        return Saved(merge.widened(output), log_sums, shifts)

    def visit(state: Saved | None, block: Inputs, _: int) -> Saved:
        if state is None:
            return part(block)
        others = block._replace(sinks=None)
        return route.unless_idle(others, lambda: _merged(state, part(others), unit(options, inputs)), lambda: state)

    output, log_sums, shifts = route.travel(inputs, device, visit)
    residual = (log_sums + shifts * unit(options, inputs)).astype(jnp.float32).swapaxes(-1, -2)
    return Outputs(output.astype(inputs.query.dtype), residual, log_sums, shifts)


def _merged(first: Saved, second: Saved, unit: float) -> Saved:
    """Under the shift of the heavier, which keeps huge scores as exact as they are on one device."""
    is_heavier = first.log_sums + (first.shifts - second.shifts) * unit >= second.log_sums
    shifts = jnp.where(is_heavier, first.shifts, second.shifts)
    log_sums = ((x.log_sums + (x.shifts - shifts) * unit).swapaxes(-1, -2) for x in (first, second))
    output, log_sum = merge.combine((first.output, second.output), tuple(log_sums))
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
    options = dataclasses.replace(options, is_part=True)

    def part(block: Inputs) -> tuple[_Grads, _Grads]:
        """The gradients that stay here, and those that follow their keys."""
        staying = fused.backward(options, block, saved, Cotangents(*cotangents))
        travelling = {name: staying.pop(name) for name in ("key", "value")}
        return staying, travelling

    def visit(state: tuple[_Grads, _Grads] | None, block: Inputs, hop: int) -> tuple[_Grads, _Grads]:
        if state is None:
            return jax.tree.map(merge.widened, part(block))
        staying, arrived = state[0], route.send(state[1], hop)

        def work() -> tuple[_Grads, _Grads]:
            own, travelling = part(block._replace(sinks=None))
            return _added(staying, own), travelling

        def rest() -> tuple[_Grads, _Grads]:
            return staying, {name: jnp.zeros_like(x, block.key.dtype) for name, x in arrived.items()}

        sums, travelling = route.unless_idle(block, work, rest)
        return sums, _added(arrived, travelling)

    primals = inputs.given()
    with route.bound():
        sums = route.travel(inputs, device, visit)
        staying, travelling = ({name: x.astype(primals[name].dtype) for name, x in own.items()} for own in sums)
        return fused.placed(staying | route.send(travelling, -route.distances[-1]), inputs), None


def _added(sums: _Grads, terms: _Grads) -> _Grads:
    return sums | {name: sums[name] + merge.widened(term) for name, term in terms.items()}


attend.defvjp(_attend_and_save, _gradients)
