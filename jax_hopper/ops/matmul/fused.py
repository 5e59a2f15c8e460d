"""A contraction and its epilogue as one operation, whose `custom_vjp` is made of more of the same."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jax_hopper.kernels.matmul.problem import Inputs, Problem, activate, written
from jax_hopper.ops import choice, sharding
from jax_hopper.ops.matmul import xla
from jax_hopper.ops.matmul.contraction import GROUPS, RAGGED, Contraction, arrange
from jax_hopper.ops.operation import Arrays, Axes, Backend, Leaf, Operation, Types
from jax_hopper.toolchain.architectures import Feature

_SCALES = ("left_scale", "right_scale")


@dataclasses.dataclass(frozen=True)
class _Options:
    contraction: Contraction
    is_linear: bool  # If so, devices may each sum a part of the depth.


def _axes(options: _Options) -> Axes:
    contraction = options.contraction
    names = {name: contraction.axes_of(name) for name in (*Inputs._fields, "result", "argument", "up_sums")}
    free = contraction.result + contraction.left if options.is_linear else contraction.result
    return Axes(names, tuple(axis for axis in dict.fromkeys(free) if axis not in (GROUPS, RAGGED)))


def _choose(options: _Options, backend: Backend, _: Mapping[str, Any]) -> Leaf:
    """The choice waits for the shard's shapes, since they decide whether TMA can address its rows."""
    implementation = options.contraction.implementation

    def leaf(arrays: Arrays, results: Types) -> Arrays:
        problem, restore = arrange(options.contraction, Inputs(**arrays), results["result"], "argument" in results)
        is_empty = 0 in problem.shape or any(x.size == 0 for x in arrays.values())
        kernel = None if is_empty else choice.choose("matmul", implementation, backend, problem)
        if kernel is None or (implementation is None and _is_slower_than_xla(kernel, problem)):
            computed = xla.multiply(problem)
        else:
            computed = kernel.calls.multiply(kernel.target, problem)
        return {name: restore(x) for name, x in computed.items()}

    return leaf


def _is_slower_than_xla(kernel: choice.Kernel, problem: Problem) -> bool:
    """As measured, which is on Hopper only: see docs/benchmarks.md."""
    return kernel.name == "portable" and kernel.target.has(Feature.WGMMA) and problem.ragged is None


_operation = Operation("jax_hopper_matmul", _axes, _choose)


def _run(
    contraction: Contraction, inputs: Inputs, result: jax.ShapeDtypeStruct, keeps: bool = False
) -> dict[str, jax.Array]:
    options = _Options(contraction, contraction.activation is None and inputs.bias is None)
    return _operation(options, inputs.given(), dict.fromkeys(written(inputs, keeps), result))


def contract(contraction: Contraction, inputs: Inputs, result: jax.ShapeDtypeStruct) -> jax.Array:
    return _contract(contraction, result, sharding.vary_alike(inputs))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _contract(contraction: Contraction, result: jax.ShapeDtypeStruct, inputs: Inputs) -> jax.Array:
    return _run(contraction, inputs, result)["result"]


class _Saved(NamedTuple):
    inputs: Inputs
    wanted: dict[str, None]  # The names of the inputs that are being differentiated.
    kept: tuple[jax.Array, ...]  # What the activation was given.


def _contract_and_save(
    contraction: Contraction, result: jax.ShapeDtypeStruct, primals: Any
) -> tuple[jax.Array, _Saved]:
    inputs = Inputs(**{name: x.value for name, x in primals.given().items()})
    output, *kept = _run(contraction, inputs, result, contraction.activation is not None).values()
    return output, _Saved(inputs, {name: None for name, x in primals.given().items() if x.perturbed}, tuple(kept))


def _gradients(contraction: Contraction, result: jax.ShapeDtypeStruct, saved: _Saved, cotangent: Any) -> tuple[Inputs]:
    inputs, grads = saved.inputs.given(), {}
    if not isinstance(cotangent, SymbolicZero):
        # The gradients of the sums with `right` and with `up`.
        sums_grads = [cotangent]
        if saved.kept:
            pullback = jax.vjp(functools.partial(activate, contraction.activation), *map(_widened, saved.kept))[1]
            sums_grads = list(pullback(_widened(cotangent)))
        grads = _term_grads(contraction, result, saved, sums_grads[0])
        sums_grads[0] = _scaled(sums_grads[0], inputs, _SCALES)
        grads |= _operand_grads(contraction, saved, sums_grads)
    placed = {
        name: sharding.shard_like(grad.astype(inputs[name].dtype), jax.typeof(inputs[name]).sharding.spec)
        for name, grad in grads.items()
    }
    return (Inputs(*map(placed.get, Inputs._fields)),)  # type: ignore[arg-type]


def _term_grads(
    contraction: Contraction, result: jax.ShapeDtypeStruct, saved: _Saved, argument_grad: jax.Array
) -> dict[str, jax.Array]:
    inputs, spread = saved.inputs.given(), {}
    if "bias" in saved.wanted:
        spread["bias"] = _widened(argument_grad)
    if scales := [name for name in _SCALES if name in saved.wanted]:
        # Scales are seldom learnt, so the sums are made again rather than kept.
        bare, wide = contraction.between("left", "right", "result"), result.update(dtype=jnp.float32)
        sums = _run(bare, Inputs(saved.inputs.left, saved.inputs.right), wide)["result"]
        product = _widened(argument_grad) * sharding.shard_like(sums, jax.typeof(argument_grad).sharding.spec)
        spread |= {name: _scaled(product, inputs, tuple({*_SCALES} - {name})) for name in scales}
    return {
        name: grad.sum([axis for axis, size in enumerate(inputs[name].shape) if size == 1], keepdims=True)
        for name, grad in spread.items()
    }


def _operand_grads(contraction: Contraction, saved: _Saved, sums_grads: list[jax.Array]) -> dict[str, jax.Array]:
    inputs, grads = saved.inputs.given(), {}

    def run(names: tuple[str, str, str], left: jax.Array, right: jax.Array) -> jax.Array:
        primal = inputs[names[2]]
        operands = Inputs(left.astype(primal.dtype), right.astype(primal.dtype), group_sizes=saved.inputs.group_sizes)
        grad = _run(contraction.between(*names), operands, jax.ShapeDtypeStruct(primal.shape, primal.dtype))["result"]
        return sharding.shard_like(grad, jax.typeof(primal).sharding.spec)

    for name, sums_grad in zip(("right", "up"), sums_grads, strict=False):
        if name in saved.wanted:
            grads[name] = run(("left", "result", name), inputs["left"], sums_grad)
        if "left" in saved.wanted:
            share = run(("result", name, "left"), sums_grad, inputs[name])
            grads["left"] = grads["left"] + share if "left" in grads else share
    return grads


def _widened(array: jax.Array) -> jax.Array:
    return array.astype(jnp.float32)


def _scaled(array: jax.Array, inputs: Mapping[str, jax.Array], scales: tuple[str, ...]) -> jax.Array:
    for name in scales:
        if name in inputs:
            array = _widened(array) * _widened(inputs[name])
    return array


_contract.defvjp(_contract_and_save, _gradients, symbolic_zeros=True)
