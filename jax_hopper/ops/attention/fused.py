"""Attention as one operation for each direction, joined by `custom_vjp`."""

import functools
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from jax_hopper import checkpoint_policies
from jax_hopper.ops import dispatch
from jax_hopper.ops.attention import dq_accum, self_test
from jax_hopper.ops.transforms.meshes import typed
from jax_hopper.ops.transforms.operation import Arrays, Axes, Leaf, Operation, Types
from jax_hopper.ops.transforms.platform import Platform
from jax_hopper.spec.attention import delta_error, xla
from jax_hopper.spec.attention.params import (
    AXES,
    DIFFERENTIABLE,
    DQ_ACCUM,
    REMAINDER_TYPE,
    Cotangents,
    Inputs,
    Options,
    Outputs,
    Saved,
    has_remainder,
    is_decoding,
    lengths,
    sum_to,
    wide_type,
)

_AXES = {
    **AXES,
    "output": ("queries", "heads", "value_size"),
    "remainder": ("queries", "heads", "value_size"),
    "residual": ("queries", "heads"),
    "log_sums": ("heads", "queries"),
    "shifts": ("heads", "queries"),
    DQ_ACCUM: dq_accum.AXES,
    **delta_error.AXES,
}
_AXES |= {f"{name}_grad": axes for name, axes in _AXES.items()}


def _inputs_among(arrays: Mapping[str, Any]) -> Inputs:
    return Inputs(**{name: arrays[name] for name in Inputs._fields if name in arrays})


def _kernel(options: Options, platform: Platform, types: Mapping[str, Any]) -> dispatch.Kernel | None:
    if any(0 in array.shape for array in types.values()):
        return None
    test = functools.partial(self_test.check, options, types)
    return dispatch.choose("attention", options.implementation, platform, options, types, self_test=test)


def _choose_forward(options: Options, platform: Platform, types: Mapping[str, Any]) -> Leaf:
    kernel = _kernel(options, platform, types)

    def leaf(arrays: Arrays, results: Types) -> Arrays:
        inputs, with_remainder = Inputs(**arrays), "remainder" in results
        if kernel is None:
            return xla.forward(options, inputs, with_remainder=with_remainder)._asdict()
        # A backward pass must make the very scores that its statistics came from, which the decode kernel's may not be.
        if "log_sums" not in results and is_decoding(*lengths(options, inputs)):
            from jax_hopper.kernels.attention.decode import backend

            return backend.forward(kernel.target, options, inputs)._asdict()
        return kernel.calls.forward(kernel.target, options, inputs, with_remainder)._asdict()

    return leaf


def _choose_backward(options: Options, platform: Platform, types: Mapping[str, Any]) -> Leaf:
    kernel = _kernel(options, platform, types)
    backward: Any = functools.partial(kernel.calls.backward, kernel.target) if kernel else xla.backward
    adds_in_place = kernel and kernel.name == "hopper" and not options.reproducible and "scale" not in types

    def leaf(arrays: Arrays, results: Types) -> Arrays:
        inputs, saved = _inputs_among(arrays), Saved(**{name: arrays[name] for name in Saved._fields if name in arrays})
        run = functools.partial(
            backward, options, inputs, saved, Cotangents(arrays["output_grad"], arrays.get("residual_grad"))
        )
        wanted = {name.removesuffix("_grad"): result for name, result in results.items()}
        if DQ_ACCUM in wanted:
            # Not the inputs' batch, since `vmap` may have mapped the cotangent alone.
            shape = wanted[DQ_ACCUM].shape[:-3] + inputs.query.shape[-3:]
            wanted["query"] = jax.ShapeDtypeStruct(shape, inputs.query.dtype)
        earlier = arrays.get(DQ_ACCUM)
        if not options.is_part:
            grads = run(wanted)
        else:
            grads = run(wanted, earlier) if adds_in_place else dq_accum.added_by_xla(run, wanted, earlier)
        return {f"{name}_grad": grad for name, grad in grads.items()}

    return leaf


_forward = Operation("jax_hopper_attention", lambda _: Axes(_AXES, ("heads",)), _choose_forward)
_backward = Operation("jax_hopper_attention_backward", lambda _: Axes(_AXES, ("heads",)), _choose_backward)

type Results = tuple[jax.Array, jax.Array | None]


def _output_types(inputs: Inputs) -> dict[str, jax.ShapeDtypeStruct]:
    batch, (length, heads, _), dtype = inputs.batch, inputs.query.shape[-3:], inputs.query.dtype
    per_head = jax.ShapeDtypeStruct((*batch, heads, length), wide_type(dtype))
    return {
        "output": jax.ShapeDtypeStruct((*batch, length, heads, inputs.value.shape[-1]), dtype),
        "residual": jax.ShapeDtypeStruct((*batch, length, heads), jnp.float32),
        "log_sums": per_head,
        "shifts": per_head,
    }


def forward(options: Options, inputs: Inputs, with_remainder: bool) -> Outputs:
    types = _output_types(inputs)
    if with_remainder:
        types["remainder"] = types["output"].update(dtype=REMAINDER_TYPE)
    return Outputs(**_forward(options, inputs.given(), types))


def backward(
    options: Options,
    inputs: Inputs,
    saved: Saved,
    cotangents: Cotangents,
    names: Collection[str],
    earlier_sums: jax.Array | None = None,
    is_last: bool = True,
) -> dict[str, jax.Array]:
    """The gradients of the named inputs. Until the last of several calls, the dQ accumulator stands for dQ."""
    types = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in inputs.given().items() if name in names}
    if not is_last:
        del types["query"]
        types[DQ_ACCUM] = dq_accum.sums_type(inputs)
    if options.is_part:
        types |= delta_error.types(inputs, inputs.batch, "scale" in names)
    # Kernels give these three for the whole batch, though `vmap` may have shared them.
    whole = {name: inputs.batch + x.shape[-3:] for name, x in types.items() if name in ("query", "key", "value")}
    wanted = {f"{name}_grad": x.update(shape=whole.get(name, x.shape)) for name, x in types.items()}
    operands = {"output_grad": cotangents.output, "residual_grad": cotangents.residual, DQ_ACCUM: earlier_sums}
    operands = inputs.given() | saved._asdict() | operands
    grads = _backward(options, {name: x for name, x in operands.items() if x is not None}, wanted)
    return {name: sum_to(grads[f"{name}_grad"], like) for name, like in types.items()}


def keep(outputs: Outputs, with_residual: bool) -> tuple[Results, Saved]:
    """What a `custom_vjp` returns and what it saves, under the name that checkpoint policies know."""
    output, residual, *statistics = checkpoint_name(outputs, checkpoint_policies.ATTENTION)
    return (output, residual if with_residual else None), Saved(output, *statistics)


def unwrapped(primals: Any) -> tuple[Inputs, dict[str, None]]:
    """From what a `custom_vjp` gives its forward rule: the inputs, and the names of those that get gradients.

    Kernels make those of query, key and value together. Any other takes a kernel of its own, so only if it is used.
    """
    given = primals.given()
    names = (*DIFFERENTIABLE[:3], *(name for name in DIFFERENTIABLE[3:] if name in given and given[name].perturbed))
    return Inputs(**{name: x.value for name, x in given.items()}), dict.fromkeys(names)


def instantiated(cotangents: Any) -> Cotangents:
    output, residual = cotangents
    return Cotangents(
        ad.instantiate_zeros(ad.Zero(output.aval)) if isinstance(output, SymbolicZero) else output,
        None if isinstance(residual, SymbolicZero) else residual,
    )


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
    return keep(forward(options, inputs, False), with_residual)[0]


def _attend_and_save(options: Options, with_residual: bool, primals: Any) -> tuple[Results, Any]:
    inputs, names = unwrapped(primals)
    results, saved = keep(forward(options, inputs, has_remainder(inputs)), with_residual)
    return results, (inputs, names, saved)


def _gradients(options: Options, _: bool, kept: Any, cotangents: Any) -> tuple[Inputs]:
    inputs, names, saved = kept
    return (placed(backward(options, inputs, saved, instantiated(cotangents), names), inputs),)


_attend.defvjp(_attend_and_save, _gradients, symbolic_zeros=True)
