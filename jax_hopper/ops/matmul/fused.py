"""A contraction and its epilogue as one operation, whose `custom_vjp` is made of more of the same."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero

from jax_hopper import checkpoint_policies
from jax_hopper.ops import backends, dispatch
from jax_hopper.ops.matmul.contraction import GROUPS, RAGGED, Contraction, arrange
from jax_hopper.ops.transforms.meshes import typed
from jax_hopper.ops.transforms.meshes.shard import Shard
from jax_hopper.ops.transforms.operation import Arrays, Axes, Compute, Operation, Types, add_up_shards
from jax_hopper.ops.transforms.platform import Platform
from jax_hopper.spec.matmul.params import Inputs, activate, finish, group_bounds, written

_SCALES = ("lhs_scale", "rhs_scale")


def _axes(contraction: Contraction) -> Axes:
    names = {name: contraction.axes_of(name) for name in (*Inputs._fields, "result", "preactivation", "up_sums")}
    return Axes(names, tuple({*contraction.result, *contraction.lhs} - {GROUPS}), (RAGGED,))


def _multiply(platform: Platform, contraction: Contraction, inputs: Inputs, results: Types) -> Arrays:
    spec, restore = arrange(contraction, inputs, results["result"], "preactivation" in results)
    computed = dispatch.run(backends.MATMUL, contraction.request, spec, platform, inputs)
    return {name: restore(x) for name, x in computed.items()}


def _on_shard(compute: Compute, shard: Shard, contraction: Contraction, inputs: Inputs, results: Types) -> Arrays:
    if inputs.group_sizes is not None and RAGGED in shard.split.along:
        start, stop = shard.span(RAGGED)
        inputs = inputs._replace(group_sizes=jnp.diff(jnp.maximum(group_bounds(inputs.group_sizes, stop), start)))
    if not shard.is_partial("result") or (contraction.activation is None and inputs.bias is None):
        return add_up_shards(compute, shard, contraction, inputs, results)
    # A bias or an activation must wait for all of K.
    bare, like = contraction.between("lhs", "rhs", "result"), results["result"]
    wide = {"result": like.update(dtype=jnp.float32)}
    rhs_arrays = (rhs for rhs in (inputs.rhs, inputs.up) if rhs is not None)
    sums = (add_up_shards(compute, shard, bare, Inputs(inputs.lhs, x), wide)["result"] for x in rhs_arrays)
    finished = finish(inputs, contraction.activation, *sums)
    return {name: finished[name].astype(like.dtype) for name in results}


_operation = Operation("jax_hopper_matmul", _axes, _multiply, _on_shard)


def _run(
    contraction: Contraction, inputs: Inputs, result: jax.ShapeDtypeStruct, saves_preactivation: bool = False
) -> dict[str, jax.Array]:
    return _operation(contraction, inputs, dict.fromkeys(written(inputs, saves_preactivation), result))


def contract(contraction: Contraction, inputs: Inputs, result: jax.ShapeDtypeStruct) -> jax.Array:
    return _operation(contraction, typed.vary_alike(inputs), {"result": result}, _with_gradient)["result"]


def _with_gradient(contraction: Contraction, inputs: Inputs, results: Types) -> Arrays:
    return {"result": _contract(contraction, results["result"], inputs)}


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _contract(contraction: Contraction, result: jax.ShapeDtypeStruct, inputs: Inputs) -> jax.Array:
    return _run(contraction, inputs, result)["result"]


class _Saved(NamedTuple):
    inputs: Inputs
    wanted: dict[str, None]  # The names of the inputs that are being differentiated.
    kept: tuple[jax.Array, ...]  # What the activation was given.


def _forward_rule(contraction: Contraction, result: jax.ShapeDtypeStruct, primals: Any) -> tuple[jax.Array, _Saved]:
    inputs = Inputs(**{name: x.value for name, x in primals.given().items()})
    saves_preactivation = contraction.activation is not None
    # Float16 may lack the range for the pre-activation, though it holds the result and the gradients.
    is_wide = saves_preactivation and (result.dtype == jnp.float16 or inputs.lhs.dtype == jnp.float32)
    results = _run(contraction, inputs, result.update(dtype=jnp.float32) if is_wide else result, saves_preactivation)
    results["result"] = results["result"].astype(result.dtype)
    output, *kept = (checkpoint_name(x, checkpoint_policies.MATMUL) for x in results.values())
    return output, _Saved(inputs, {name: None for name, x in primals.given().items() if x.perturbed}, tuple(kept))


def _gradients(contraction: Contraction, result: jax.ShapeDtypeStruct, saved: _Saved, cotangent: Any) -> tuple[Inputs]:
    contraction = dataclasses.replace(contraction, request=contraction.request._replace(is_backward=True))
    inputs, grads = saved.inputs.given(), {}
    if not isinstance(cotangent, SymbolicZero):
        # The gradients of the sums with `rhs` and with `up`.
        sums_grads = [cotangent]
        if saved.kept:
            pullback = jax.vjp(functools.partial(activate, contraction.activation), *map(_widened, saved.kept))[1]
            sums_grads = list(pullback(_widened(cotangent)))
            if contraction.activation == "relu" and len(saved.kept) == 1 and cotangent.dtype == jnp.float16:
                # Exact, since the slope is 0 or 1. It keeps the gradients' products in float16.
                sums_grads = [sums_grads[0].astype(jnp.float16)]
        grads = _epilogue_grads(contraction, result, saved, sums_grads[0])
        sums_grads[0] = _scaled(sums_grads[0], inputs, _SCALES)
        grads |= _operand_grads(contraction, saved, sums_grads)
    placed = {
        name: typed.shard_like(grad.astype(inputs[name].dtype), jax.typeof(inputs[name]).sharding.spec)
        for name, grad in grads.items()
    }
    return (Inputs(*map(placed.get, Inputs._fields)),)  # type: ignore[arg-type]


def _epilogue_grads(
    contraction: Contraction, result: jax.ShapeDtypeStruct, saved: _Saved, preactivation_grad: jax.Array
) -> dict[str, jax.Array]:
    inputs, spread = saved.inputs.given(), {}
    if "bias" in saved.wanted:
        spread["bias"] = _widened(preactivation_grad)
    if scales := [name for name in _SCALES if name in saved.wanted]:
        # Scales are seldom learnt, so the sums are made again rather than kept.
        bare, wide = contraction.between("lhs", "rhs", "result"), result.update(dtype=jnp.float32)
        sums = _run(bare, Inputs(saved.inputs.lhs, saved.inputs.rhs), wide)["result"]
        product = _widened(preactivation_grad) * typed.shard_like(sums, jax.typeof(preactivation_grad).sharding.spec)
        spread |= {name: _scaled(product, inputs, tuple({*_SCALES} - {name})) for name in scales}
    return {
        name: grad.sum([axis for axis, size in enumerate(inputs[name].shape) if size == 1], keepdims=True)
        for name, grad in spread.items()
    }


def _operand_grads(contraction: Contraction, saved: _Saved, sums_grads: list[jax.Array]) -> dict[str, jax.Array]:
    inputs, grads = saved.inputs.given(), {}
    for name, sums_grad in zip(("rhs", "up"), sums_grads, strict=False):
        if name in saved.wanted:
            of_rhs = contraction.between("lhs", "result", name)
            grads[name] = _gradient(of_rhs, saved.inputs._replace(rhs=sums_grad), inputs[name])
        if "lhs" in saved.wanted:
            of_lhs = contraction.between("result", name, "lhs")
            share = _gradient(of_lhs, saved.inputs._replace(lhs=sums_grad, rhs=inputs[name]), inputs["lhs"])
            grads["lhs"] = grads["lhs"] + share if "lhs" in grads else share
    return grads


def _gradient(contraction: Contraction, factors: Inputs, primal: jax.Array) -> jax.Array:
    """`lhs @ rhs`, summed along the axes over which `vmap` has shared the primal. It may be wider than that."""
    lhs, rhs, rank = factors.lhs, factors.rhs, primal.ndim - len(contraction.result)
    mapped, shape = jnp.broadcast_shapes(lhs.shape[:rank], rhs.shape[:rank]), primal.shape
    shared = [axis for axis in range(rank) if primal.shape[axis] == 1]
    # Summing in the kernel takes a copy of both factors unless their K comes first. A ragged K has no room.
    k = {*contraction.lhs} - {*contraction.result}
    copies = any({*axes[: len(k)]} != k for axes in (contraction.lhs, contraction.rhs))
    # Float16 has too little range for any value on the way to a gradient, so what is not float16 yet stays float32.
    wide = jnp.float32 if primal.dtype == jnp.float16 else None
    if factors.group_sizes is not None or (copies and math.prod(mapped + shape[rank:]) <= lhs.size + rhs.size):
        shape = mapped + shape[rank:]
    else:
        lhs, rhs = (
            _summed(x, [axis for axis in shared if other.shape[axis] == 1 != x.shape[axis]], wide)
            for x, other in ((lhs, rhs), (rhs, lhs))
        )
    if wide and not lhs.dtype == rhs.dtype == primal.dtype:
        grad = _in_tf32(contraction, Inputs(lhs, rhs, group_sizes=factors.group_sizes), shape)
    else:
        operands = Inputs(lhs.astype(primal.dtype), rhs.astype(primal.dtype), group_sizes=factors.group_sizes)
        dtype = wide if wide and shape != primal.shape else primal.dtype
        grad = _run(contraction, operands, jax.ShapeDtypeStruct(shape, dtype))["result"]
    return typed.shard_like(_summed(grad, shared if shape != primal.shape else []), jax.typeof(primal).sharding.spec)


def _in_tf32(contraction: Contraction, factors: Inputs, shape: tuple[int, ...]) -> jax.Array:
    """TF32 has float16's precision and float32's range. No scaling to float16 would serve every cotangent."""
    if contraction.request.implementation == "hopper":
        # That kernel takes no float32.
        contraction = dataclasses.replace(contraction, request=contraction.request._replace(implementation="triton"))
    # Tensor cores would truncate.
    rounded = {
        name: jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=10) if x.dtype == jnp.float32 else _widened(x)
        for name, x in factors.operands().items()
    }
    return _run(contraction, factors._replace(**rounded), jax.ShapeDtypeStruct(shape, jnp.float32))["result"]


def _summed(array: jax.Array, axes: list[int], dtype: Any = None) -> jax.Array:
    return array.sum(axes, dtype, keepdims=True) if axes else array


def _widened(array: jax.Array) -> jax.Array:
    return array.astype(jnp.float32)


def _scaled(array: jax.Array, inputs: Mapping[str, jax.Array], scales: tuple[str, ...]) -> jax.Array:
    for name in scales:
        if name in inputs:
            array = _widened(array) * _widened(inputs[name])
    return array


_contract.defvjp(_forward_rule, _gradients, symbolic_zeros=True)
