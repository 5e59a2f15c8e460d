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
from jax_hopper.ops import backends, dispatch
from jax_hopper.ops.transforms.meshes import typed
from jax_hopper.ops.transforms.operation import Arrays, Axes, Operation, Types
from jax_hopper.ops.transforms.platform import Platform
from jax_hopper.spec.attention import delta_error, dq_accum, params
from jax_hopper.spec.attention.params import DIFFERENTIABLE, DQ_ACCUM, Cotangents, Inputs, Options, Outputs, Saved

_QKV = DIFFERENTIABLE[:3]
_AXES = {
    **params.AXES,
    **dict.fromkeys(("output", "output_grad", "remainder"), ("queries", "heads", "value_size")),
    **dict.fromkeys(("residual", "residual_grad"), ("queries", "heads")),
    **dict.fromkeys(("log_sums", "shifts"), ("heads", "queries")),
    DQ_ACCUM: dq_accum.AXES,
    **delta_error.AXES,
}

type Results = tuple[jax.Array, jax.Array | None]


def _run_forward(platform: Platform, options: Options, inputs: Inputs, wanted: Types) -> Arrays:
    spec = params.ForwardSpec(options, inputs, wanted)
    return dispatch.run(backends.ATTENTION, options.request, spec, platform, inputs)


def _run_backward(platform: Platform, options: Options, operands: Any, wanted: Types) -> Arrays:
    inputs, saved, cotangents, earlier = operands
    query = jax.ShapeDtypeStruct(wanted["key"].shape[:-3] + inputs.query.shape[-3:], inputs.query.dtype)
    spec = params.BackwardSpec(options, inputs, saved, cotangents, earlier[DQ_ACCUM], {"query": query, **wanted})
    return dispatch.run(backends.ATTENTION_BACKWARD, options.request._replace(is_backward=True), spec, platform, inputs)


_forward = Operation("jax_hopper_attention", lambda _: Axes(_AXES, ("heads",)), _run_forward)
_backward = Operation("jax_hopper_attention_backward", lambda _: Axes(_AXES, ("heads",)), _run_backward)


def _output_types(inputs: Inputs, with_remainder: bool) -> dict[str, jax.ShapeDtypeStruct]:
    saved = params.saved_types(inputs, with_remainder)
    residual = jax.ShapeDtypeStruct(saved["output"].shape[:-1], jnp.float32)
    return {"output": saved["output"], "residual": residual} | saved


def forward(options: Options, inputs: Inputs, with_remainder: bool) -> Outputs:
    return Outputs(**_forward(options, inputs, _output_types(inputs, with_remainder)))


def backward(
    options: Options,
    inputs: Inputs,
    saved: Saved,
    cotangents: Cotangents,
    names: Collection[str],
    accum: jax.Array | None = None,
    is_last: bool = True,
) -> dict[str, jax.Array]:
    """The gradients of the named inputs. Until the last of several calls, the dQ accumulator stands for dQ."""
    types = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in inputs.given().items() if name in names}
    if not is_last:
        del types["query"]
        types[DQ_ACCUM] = dq_accum.accum_type(inputs.query, inputs.batch)
    if options.is_part:
        types |= delta_error.types(inputs, inputs.batch, "scale" in names)
    # Kernels give these three for the whole batch, though `vmap` may have shared them.
    whole = {name: x.update(shape=inputs.batch + x.shape[-3:]) for name, x in types.items() if name in _QKV}
    grads = _backward(options, (inputs, saved, cotangents, {DQ_ACCUM: accum}), types | whole)
    return {name: params.sum_to(grads[name], like) for name, like in types.items()}


def keep(outputs: Outputs, with_residual: bool) -> tuple[Results, Saved]:
    """What a `custom_vjp` returns and what it saves, under the name that checkpoint policies know."""
    output, residual, *statistics = checkpoint_name(outputs, checkpoint_policies.ATTENTION)
    return (output, residual if with_residual else None), Saved(output, *statistics)


def unwrapped(primals: Any) -> tuple[Inputs, dict[str, None]]:
    """From what a `custom_vjp` gives its forward rule: the inputs, and the names of those that get gradients.

    Kernels make those of query, key and value together. Any other takes a kernel of its own, so only if it is used.
    """
    given = primals.given()
    names = (*_QKV, *(name for name in DIFFERENTIABLE[3:] if name in given and given[name].perturbed))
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
    types = dict(list(_output_types(inputs, False).items())[: 1 + with_residual])
    results = _forward(options, typed.vary_alike(inputs), types, _with_gradient)
    return like_query((results["output"], results.get("residual")), inputs.query)


def _with_gradient(options: Options, inputs: Inputs, results: Types) -> Arrays:
    if options.page_size:
        raise TypeError('The kernels of paged_attention have no derivatives. Pass implementation="xla" for them.')
    output, residual = _attend(options, "residual" in results, inputs)
    return {"output": output} if residual is None else {"output": output, "residual": residual}


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(options: Options, with_residual: bool, inputs: Inputs) -> Results:
    return keep(forward(options, inputs, False), with_residual)[0]


def _forward_rule(options: Options, with_residual: bool, primals: Any) -> tuple[Results, Any]:
    inputs, names = unwrapped(primals)
    results, saved = keep(forward(options, inputs, params.has_remainder(inputs)), with_residual)
    return results, (inputs, names, saved)


def _gradients(options: Options, _: bool, kept: Any, cotangents: Any) -> tuple[Inputs]:
    inputs, names, saved = kept
    return (placed(backward(options, inputs, saved, instantiated(cotangents), names), inputs),)


_attend.defvjp(_forward_rule, _gradients, symbolic_zeros=True)
