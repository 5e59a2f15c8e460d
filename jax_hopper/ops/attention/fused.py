"""Attention as one operation for each direction, joined by `custom_vjp`."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jax_hopper import checkpoint_policies
from jax_hopper.kernels.attention import scale_grad
from jax_hopper.kernels.attention.problem import (
    AXES,
    DIFFERENTIABLE,
    RUNNING_SUMS,
    Cotangents,
    Inputs,
    Options,
    Outputs,
    Saved,
    is_decoding,
    lengths,
    sum_to,
)
from jax_hopper.ops import choice
from jax_hopper.ops.attention import running, self_test, xla
from jax_hopper.ops.backend import Backend
from jax_hopper.ops.meshes import typed
from jax_hopper.ops.operation import Arrays, Axes, Leaf, Operation, Types

_AXES = {
    **AXES,
    "output": ("queries", "heads", "value_size"),
    "residual": ("queries", "heads"),
    "log_sums": ("heads", "queries"),
    "shifts": ("heads", "queries"),
    RUNNING_SUMS: running.AXES,
    scale_grad.ROW_SUMS: scale_grad.AXES,
}
_AXES |= {f"{name}_grad": axes for name, axes in _AXES.items()}


def _inputs_among(arrays: Mapping[str, Any]) -> Inputs:
    return Inputs(**{name: arrays[name] for name in Inputs._fields if name in arrays})


def _kernel(options: Options, backend: Backend, types: Mapping[str, Any]) -> choice.Kernel | None:
    if any(0 in array.shape for array in types.values()):
        return None
    test = functools.partial(self_test.check, options, types)
    return choice.choose("attention", options.implementation, backend, options, types, self_test=test)


def _choose_forward(options: Options, backend: Backend, types: Mapping[str, Any]) -> Leaf:
    kernel = _kernel(options, backend, types)

    def leaf(arrays: Arrays, results: Types) -> Arrays:
        inputs = Inputs(**arrays)
        if kernel is None:
            return xla.forward(options, inputs)._asdict()
        # A backward pass must make the very scores that its statistics came from, which the decode kernel's may not be.
        if "log_sums" not in results and is_decoding(*lengths(options, inputs)):
            from jax_hopper.kernels.attention.decode import calls

            return calls.forward(kernel.target, options, inputs)._asdict()
        return kernel.calls.forward(kernel.target, options, inputs)._asdict()

    return leaf


def _choose_backward(options: Options, backend: Backend, types: Mapping[str, Any]) -> Leaf:
    kernel = _kernel(options, backend, types)
    backward: Any = functools.partial(kernel.calls.backward, kernel.target) if kernel else xla.backward
    adds_in_place = kernel and kernel.name == "hopper" and not options.reproducible and "scale" not in types

    def leaf(arrays: Arrays, results: Types) -> Arrays:
        inputs, saved = _inputs_among(arrays), Saved(*(arrays[name] for name in Saved._fields))
        run = functools.partial(
            backward, options, inputs, saved, Cotangents(arrays["output_grad"], arrays.get("residual_grad"))
        )
        wanted = {name.removesuffix("_grad"): result for name, result in results.items()}
        if RUNNING_SUMS in wanted:
            # Not the inputs' batch, since `vmap` may have mapped the cotangent alone.
            shape = wanted[RUNNING_SUMS].shape[:-3] + inputs.query.shape[-3:]
            wanted["query"] = jax.ShapeDtypeStruct(shape, inputs.query.dtype)
        earlier = arrays.get(RUNNING_SUMS)
        if not options.is_part:
            grads = run(wanted)
        else:
            grads = run(wanted, earlier) if adds_in_place else running.added_by_xla(run, wanted, earlier)
        return {f"{name}_grad": grad for name, grad in grads.items()}

    return leaf


_forward = Operation("jax_hopper_attention", lambda _: Axes(_AXES, ("heads",)), _choose_forward)
_backward = Operation("jax_hopper_attention_backward", lambda _: Axes(_AXES, ("heads",)), _choose_backward)

type Results = tuple[jax.Array, jax.Array | None]


def _output_types(inputs: Inputs) -> dict[str, jax.ShapeDtypeStruct]:
    batch, (length, heads, _), dtype = inputs.batch, inputs.query.shape[-3:], inputs.query.dtype
    per_head = jax.ShapeDtypeStruct((*batch, heads, length), xla.wide_type(dtype))
    return {
        "output": jax.ShapeDtypeStruct((*batch, length, heads, inputs.value.shape[-1]), dtype),
        "residual": jax.ShapeDtypeStruct((*batch, length, heads), jnp.float32),
        "log_sums": per_head,
        "shifts": per_head,
    }


def forward(options: Options, inputs: Inputs) -> Outputs:
    return Outputs(**_forward(options, inputs.given(), _output_types(inputs)))


def backward(
    options: Options,
    inputs: Inputs,
    saved: Saved,
    cotangents: Cotangents,
    running_sums: jax.Array | None = None,
    is_last: bool = True,
) -> dict[str, jax.Array]:
    """Until the last of several calls, running sums stand for the query's gradient."""
    types = {
        name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in inputs.given().items() if name in DIFFERENTIABLE
    }
    if not is_last:
        del types["query"]
        types[RUNNING_SUMS] = running.sums_type(inputs)
    if options.is_part and inputs.scale is not None:
        types[scale_grad.ROW_SUMS] = scale_grad.row_sums_type(inputs, saved.log_sums.dtype)
    # Kernels give these three for the whole batch, though `vmap` may have shared them.
    whole = {name: inputs.batch + x.shape[-3:] for name, x in types.items() if name in ("query", "key", "value")}
    wanted = {f"{name}_grad": x.update(shape=whole.get(name, x.shape)) for name, x in types.items()}
    operands = {"output_grad": cotangents.output, "residual_grad": cotangents.residual, RUNNING_SUMS: running_sums}
    operands = inputs.given() | saved._asdict() | operands
    grads = _backward(options, {name: x for name, x in operands.items() if x is not None}, wanted)
    return {name: sum_to(grads[f"{name}_grad"], like) for name, like in types.items()}


def keep(outputs: Outputs, with_residual: bool) -> tuple[Results, Saved]:
    """What a `custom_vjp` returns and what it saves, under the name that checkpoint policies know."""
    output, residual, *statistics = (checkpoint_name(x, checkpoint_policies.ATTENTION) for x in outputs)
    return (output, residual if with_residual else None), Saved(output, *statistics)


def placed(grads: Mapping[str, jax.Array], inputs: Inputs) -> Inputs:
    primals = inputs.given()
    return Inputs(**{name: typed.shard_like(x, jax.typeof(primals[name]).sharding.spec) for name, x in grads.items()})


def like_query(results: Results, query: jax.Array) -> Results:
    """With the query's Explicit sharding."""
    (*spec, _), (output, residual) = jax.typeof(query).sharding.spec, results
    if not any(spec):
        return results
    residual = None if residual is None else typed.shard_like(residual, jax.P(*spec))
    return typed.shard_like(output, jax.P(*spec, None)), residual


def attend(options: Options, with_residual: bool, inputs: Inputs) -> Results:
    """The output and, if asked for, the residual."""
    types = dict(list(_output_types(inputs).items())[: 1 + with_residual])
    results = _forward(options, typed.vary_alike(inputs).given(), types, _with_gradient)
    return like_query((results["output"], results.get("residual")), inputs.query)


def _with_gradient(options: Options, arrays: Arrays, results: Types) -> Arrays:
    if options.page_size:
        raise TypeError('The kernels of paged_attention have no derivatives. Pass implementation="xla" for them.')
    output, residual = _attend(options, "residual" in results, Inputs(**arrays))
    return {"output": output} if residual is None else {"output": output, "residual": residual}


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(options: Options, with_residual: bool, inputs: Inputs) -> Results:
    return _attend_and_save(options, with_residual, inputs)[0]


def _attend_and_save(options: Options, with_residual: bool, inputs: Inputs) -> tuple[Results, tuple[Inputs, Saved]]:
    results, saved = keep(forward(options, inputs), with_residual)
    return results, (inputs, saved)


def _gradients(options: Options, _: bool, kept: tuple[Inputs, Saved], cotangents: Results) -> tuple[Inputs]:
    inputs, saved = kept
    return (placed(backward(options, inputs, saved, Cotangents(*cotangents)), inputs),)


_attend.defvjp(_attend_and_save, _gradients)
