"""Attention as one operation for each pass."""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from jax_hopper.ops import backends, dispatch, records
from jax_hopper.ops.attention import returns
from jax_hopper.ops.attention.passes import AttentionPasses
from jax_hopper.ops.transforms import derivatives, per_shard
from jax_hopper.ops.transforms.meshes import typed
from jax_hopper.ops.transforms.meshes.shard import Shard
from jax_hopper.ops.transforms.operation import Arrays, Axes, Compute, Operation, Types, add_up_shards
from jax_hopper.ops.transforms.platform import Platform
from jax_hopper.spec.attention import delta_error, dq_accum, params, query_blocks, xla
from jax_hopper.spec.attention.params import DQ_ACCUM, TANGENT_RESULTS, Cotangents, Inputs, Options, Outputs, Saved
from jax_hopper.spec.broadcasting import sum_to

_NAMES = {**params.AXES, **params.RESULT_AXES, DQ_ACCUM: dq_accum.AXES, **delta_error.AXES}


def _axes(options: Options) -> Axes:
    names = _NAMES | {name: params.axes_of(name) for mod in options.mods.values() for name in mod.operands}
    # A ring has split its queries already, and its dQ accumulator has them in an order of its own.
    independent = ("heads",) if options.is_part else ("heads", "queries")
    return Axes(names | {f"{name}_tangent": axes for name, axes in names.items()}, independent, ("queries",))


def _on_shard(compute: Compute, shard: Shard, options: Options, operands: Any, wanted: Types) -> Arrays:
    if "queries" in shard.split.along:
        inputs, *others = [operands] if isinstance(operands, Inputs) else operands
        options, inputs = query_blocks.without_positions(options, inputs, shard.span("queries")[0])
        operands = (inputs, *others) if others else inputs
    return add_up_shards(compute, shard, options, operands, wanted)


def _run_forward(platform: Platform, options: Options, inputs: Inputs, wanted: Types) -> Arrays:
    spec = params.ForwardSpec(options, inputs, wanted)
    return dispatch.run(backends.ATTENTION, options.request, spec, platform, inputs)


def _run_tangent(platform: Platform, options: Options, operands: Any, wanted: Types) -> Arrays:
    inputs, saved, given = operands
    tangents = {name.removesuffix("_tangent"): x for name, x in given.items()}
    if tangents.keys().isdisjoint(("query", "key")):
        tangents["query"] = jnp.zeros_like(inputs.query)
    spec = params.TangentSpec(options, inputs, saved, tangents, wanted)
    request = options.request._replace(derivative="tangent")
    return dispatch.run(backends.ATTENTION_TANGENT, request, spec, platform, inputs)


def _run_backward(platform: Platform, options: Options, operands: Any, wanted: Types) -> Arrays:
    inputs, saved, cotangents, earlier = operands
    query = jax.ShapeDtypeStruct(wanted["key"].shape[:-3] + inputs.query.shape[-3:], inputs.query.dtype)
    spec = params.BackwardSpec(options, inputs, saved, cotangents, earlier[DQ_ACCUM], {"query": query, **wanted})
    request = options.request._replace(derivative="backward")
    return dispatch.run(backends.ATTENTION_BACKWARD, request, spec, platform, inputs)


_forward = Operation("jax_hopper_attention", _axes, _run_forward, _on_shard)
_tangent = Operation("jax_hopper_attention_tangent", _axes, _run_tangent, _on_shard)
_backward = Operation("jax_hopper_attention_backward", _axes, _run_backward, _on_shard)


def _output_types(options: Options, inputs: Inputs, with_remainder: bool) -> dict[str, jax.ShapeDtypeStruct]:
    saved = params.saved_types(inputs, with_remainder)
    residual = jax.ShapeDtypeStruct(saved["output"].shape[:-1], jnp.float32)
    max_logits = {"max_logits": saved["shifts"]} if options.with_max_logits else {}
    return {"output": saved["output"], "residual": residual} | saved | max_logits


def forward(options: Options, inputs: Inputs, with_remainder: bool) -> Outputs:
    return Outputs(**_forward(options, inputs, _output_types(options, inputs, with_remainder)))


def backward(
    options: Options,
    inputs: Inputs,
    saved: Saved,
    cotangents: Cotangents,
    names: Collection[str],
    accum: jax.Array | None = None,
    is_last: bool = True,
) -> dict[str, jax.Array]:
    """The gradients of the named inputs. Until the last of several calls, the dQ accumulator stands for dQ.

    A part of a softmax may also name `delta_error.LOGIT_GRADS`.
    """
    types = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in inputs.given().items() if name in names}
    if not is_last:
        del types["query"]
        types[DQ_ACCUM] = dq_accum.accum_type(inputs.query, inputs.batch)
    if options.is_part:
        types |= delta_error.types(inputs, inputs.batch, "scale" in names)
    if delta_error.LOGIT_GRADS in names:
        types[delta_error.LOGIT_GRADS] = params.saved_types(inputs, False)["log_sums"]
    # Kernels give these three for the whole batch, though `vmap` may have shared them.
    whole = {name: x.update(shape=inputs.batch + x.shape[-3:]) for name, x in types.items() if name in params.QKV}
    grads = _backward(options, (inputs, saved, cotangents, {DQ_ACCUM: accum}), types | whole)
    return {name: sum_to(grads[name], like) for name, like in types.items()}


def plain(options: Options, inputs: Inputs, with_remainder: bool = False) -> Outputs:
    """The forward pass in plain JAX, for the derivatives that no kernel has."""
    options, inputs = query_blocks.without_positions(dataclasses.replace(options, with_max_logits=False), inputs)
    return Outputs(
        **per_shard.call(
            _Plain(options), typed.vary_alike(inputs).given(), _output_types(options, inputs, with_remainder)
        )
    )


@dataclasses.dataclass(frozen=True)
class _Plain:
    options: Options

    @property
    def axes(self) -> Axes:
        return dataclasses.replace(_axes(self.options), positional=())

    def __call__(self, arrays: Arrays, results: Types) -> Arrays:
        request = self.options.request
        inputs = records.noted(Inputs.of(arrays), request, "xla", [f"no kernel has attention's {request.derivative}."])
        return xla.forward(self.options, inputs, with_remainder="remainder" in results).given()


def attend(options: Options, with_residual: bool, inputs: Inputs) -> dict[str, jax.Array]:
    """The outputs that the call returns."""
    types = _output_types(options, inputs, False)
    wanted = {name: types[name] for name in returns.names(options, with_residual)}
    return returns.like_query(_forward(options, typed.vary_alike(inputs), wanted, _with_derivatives), inputs.query)


def _with_derivatives(options: Options, inputs: Inputs, wanted: Types) -> Arrays:
    if options.page_size:
        name = options.request.function
        raise TypeError(f'The kernels of {name} have no derivatives. Pass implementation="xla" for them.')
    return derivatives.differentiable(_Passes(options), inputs.dequantized().given(), tuple(wanted))


@dataclasses.dataclass(frozen=True)
class _Passes(AttentionPasses):
    def outputs(self, arrays: Arrays, with_remainder: bool) -> Outputs:
        return forward(self.options, Inputs.of(arrays), with_remainder)

    def tangent(self, inputs: Arrays, saved: Arrays, tangents: Arrays) -> Arrays:
        own, names = tuple(inputs), {name: f"{name}_tangent" for name in tangents}

        def by_kernel(arrays: Arrays) -> Arrays:
            primals, kept = (
                Inputs.of({name: arrays[name] for name in own}),
                Saved(**{name: arrays[name] for name in saved}),
            )
            types = dict(zip(TANGENT_RESULTS, _output_types(self.options, primals, False).values(), strict=False))
            moved = _tangent(self.options, (primals, kept, {name: arrays[name] for name in names.values()}), types)
            return {name.removesuffix("_tangent"): x for name, x in moved.items()}

        def by_jax(arrays: Arrays) -> Arrays:
            function = functools.partial(self.results, "second derivative")
            moving = {name: arrays[alias] for name, alias in names.items()}
            return derivatives.tangent_of(function, {name: arrays[name] for name in own}, moving)

        given = {names[name]: x for name, x in tangents.items()}
        return derivatives.differentiated_as(by_jax, by_kernel, {**inputs, **saved, **given})

    def gradients(self, arrays: Arrays, saved: Saved, cotangents: Cotangents, names: Collection[str]) -> Arrays:
        return backward(self.options, Inputs.of(arrays), saved, cotangents, names)

    def plain(self, arrays: Arrays) -> Outputs:
        return plain(self.options, Inputs.of(arrays))
