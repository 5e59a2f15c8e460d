"""Attention as one operation for each direction, joined by `custom_vjp`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jax_hopper.kernels.attention.problem import AXES, DIFFERENTIABLE, Cotangents, Inputs, Options, Outputs, Saved
from jax_hopper.ops import choice, sharding
from jax_hopper.ops.attention import self_test, xla
from jax_hopper.ops.operation import Arrays, Axes, Backend, Leaf, Operation, Types

_AXES = {
    **AXES,
    "output": ("queries", "heads", "value_size"),
    "residual": ("queries", "heads"),
    "log_sums": ("heads", "queries"),
    "shifts": ("heads", "queries"),
}
_AXES |= {f"{name}_grad": axes for name, axes in _AXES.items()}


def _inputs_among(arrays: Mapping[str, Any]) -> Inputs:
    return Inputs(**{name: arrays[name] for name in Inputs._fields if name in arrays})


def _implementation(direction: str, options: Options, backend: Backend, types: Mapping[str, Any]) -> Callable[..., Any]:
    is_empty = any(0 in array.shape for array in types.values())
    test = functools.partial(self_test.check, options, types)
    kernel = (
        None
        if is_empty
        else choice.choose("attention", options.implementation, backend, options, types, self_test=test)
    )
    return functools.partial(getattr(kernel.calls, direction), kernel.target) if kernel else getattr(xla, direction)


def _choose_forward(options: Options, backend: Backend, types: Mapping[str, Any]) -> Leaf:
    forward = _implementation("forward", options, backend, types)
    return lambda arrays, _: forward(options, Inputs(**arrays))._asdict()


def _choose_backward(options: Options, backend: Backend, types: Mapping[str, Any]) -> Leaf:
    backward = _implementation("backward", options, backend, types)

    def leaf(arrays: Arrays, results: Types) -> Arrays:
        saved = Saved(*(arrays[name] for name in Saved._fields))
        cotangents = Cotangents(arrays["output_grad"], arrays.get("residual_grad"))
        wanted = {name.removesuffix("_grad"): result for name, result in results.items()}
        grads = backward(options, _inputs_among(arrays), saved, cotangents, wanted)
        return {f"{name}_grad": grad for name, grad in grads.items()}

    return leaf


_forward = Operation("jax_hopper_attention", lambda _: Axes(_AXES, ("heads",)), _choose_forward)
_backward = Operation("jax_hopper_attention_backward", lambda _: Axes(_AXES, ("heads",)), _choose_backward)

type _Results = tuple[jax.Array, jax.Array | None]


def attend(options: Options, with_residual: bool, inputs: Inputs) -> _Results:
    """The output and, if asked for, the residual."""
    output, residual = _attend(options, with_residual, sharding.vary_alike(inputs))
    *spec, _ = jax.typeof(inputs.query).sharding.spec
    if any(spec):
        output = sharding.shard_like(output, jax.P(*spec, None))
        residual = None if residual is None else sharding.shard_like(residual, jax.P(*spec))
    return output, residual


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(options: Options, with_residual: bool, inputs: Inputs) -> _Results:
    return _attend_and_save(options, with_residual, inputs)[0]


def _attend_and_save(options: Options, with_residual: bool, inputs: Inputs) -> tuple[_Results, tuple[Inputs, Saved]]:
    *batch, length, heads, _ = inputs.query.shape
    per_head = jax.ShapeDtypeStruct((*batch, heads, length), jnp.float32)
    results = {
        "output": jax.ShapeDtypeStruct((*batch, length, heads, inputs.value.shape[-1]), inputs.query.dtype),
        "residual": jax.ShapeDtypeStruct((*batch, length, heads), jnp.float32),
        "log_sums": per_head,
        "shifts": per_head,
    }
    outputs = Outputs(**_forward(options, inputs.given(), results))
    saved = Saved(outputs.output, outputs.log_sums, outputs.shifts)
    return (outputs.output, outputs.residual if with_residual else None), (inputs, saved)


def _gradients(options: Options, _: bool, kept: tuple[Inputs, Saved], cotangents: _Results) -> tuple[Inputs]:
    inputs, saved = kept
    primals = {name: array for name, array in inputs.given().items() if name in DIFFERENTIABLE}
    incoming = {f"{name}_grad": x for name, x in zip(Cotangents._fields, cotangents, strict=True) if x is not None}
    wanted = {f"{name}_grad": jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in primals.items()}
    grads = _backward(options, {**inputs.given(), **saved._asdict(), **incoming}, wanted)
    placed = {
        name: sharding.shard_like(grads[f"{name}_grad"], jax.typeof(x).sharding.spec) for name, x in primals.items()
    }
    return (Inputs(**placed),)


_attend.defvjp(_attend_and_save, _gradients)
