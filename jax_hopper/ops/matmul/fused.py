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
from jax_hopper.kernels.matmul.problem import Inputs, Problem, activate, finish, group_bounds, written
from jax_hopper.ops import choice
from jax_hopper.ops.backend import Backend
from jax_hopper.ops.matmul import xla
from jax_hopper.ops.matmul.contraction import GROUPS, RAGGED, Contraction, arrange
from jax_hopper.ops.meshes import typed
from jax_hopper.ops.meshes.shard import Shard
from jax_hopper.ops.operation import Arrays, Axes, Compute, Leaf, Operation, Types, add_up_shards
from jax_hopper.toolchain.architectures import Feature

_SCALES = ("left_scale", "right_scale")


def _axes(contraction: Contraction) -> Axes:
    names = {name: contraction.axes_of(name) for name in (*Inputs._fields, "result", "argument", "up_sums")}
    return Axes(names, tuple({*contraction.result, *contraction.left} - {GROUPS}), (RAGGED,))


def _choose(contraction: Contraction, backend: Backend, _: Mapping[str, Any]) -> Leaf:
    """The choice waits for the shard's shapes, since they decide whether TMA can address its rows."""
    implementation = contraction.implementation

    def leaf(arrays: Arrays, results: Types) -> Arrays:
        problem, restore = arrange(contraction, Inputs(**arrays), results["result"], "argument" in results)
        is_empty = 0 in problem.shape or any(x.size == 0 for x in arrays.values())
        kernel = None if is_empty else choice.choose("matmul", implementation, backend, problem)
        if kernel is None or (implementation is None and _is_slower_than_xla(kernel, problem)):
            computed = xla.multiply(problem)
        else:
            computed = kernel.calls.multiply(kernel.target, problem)
        return {name: restore(x) for name, x in computed.items()}

    return leaf


def _is_slower_than_xla(kernel: choice.Kernel, problem: Problem) -> bool:
    """As measured, which is on Hopper only: see docs/benchmarks.md. XLA has no "high", and would run "highest"."""
    is_matched = problem.ragged is None and problem.precision != jax.lax.Precision.HIGH
    return kernel.name == "portable" and kernel.target.has(Feature.WGMMA) and is_matched


def _on_shard(compute: Compute, shard: Shard, contraction: Contraction, arrays: Arrays, results: Types) -> Arrays:
    inputs = Inputs(**arrays)
    if inputs.group_sizes is not None and RAGGED in shard.split.along:
        start, stop = shard.span(RAGGED)
        inputs = inputs._replace(group_sizes=jnp.diff(jnp.maximum(group_bounds(inputs.group_sizes, stop), start)))
    if not shard.is_partial("result") or (contraction.activation is None and inputs.bias is None):
        return add_up_shards(compute, shard, contraction, inputs.given(), results)
    # A bias or an activation must wait for the whole depth.
    bare, like = contraction.between("left", "right", "result"), results["result"]
    wide = {"result": like.update(dtype=jnp.float32)}
    rights = (right for right in (inputs.right, inputs.up) if right is not None)
    sums = (add_up_shards(compute, shard, bare, {"left": inputs.left, "right": x}, wide)["result"] for x in rights)
    finished = finish(inputs, contraction.activation, *sums)
    return {name: finished[name].astype(like.dtype) for name in results}


_operation = Operation("jax_hopper_matmul", _axes, _choose, _on_shard)


def _run(
    contraction: Contraction, inputs: Inputs, result: jax.ShapeDtypeStruct, keeps: bool = False
) -> dict[str, jax.Array]:
    return _operation(contraction, inputs.given(), dict.fromkeys(written(inputs, keeps), result))


def contract(contraction: Contraction, inputs: Inputs, result: jax.ShapeDtypeStruct) -> jax.Array:
    return _operation(contraction, typed.vary_alike(inputs).given(), {"result": result}, _with_gradient)["result"]


def _with_gradient(contraction: Contraction, arrays: Arrays, results: Types) -> Arrays:
    return {"result": _contract(contraction, results["result"], Inputs(**arrays))}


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
    keeps = contraction.activation is not None
    # Float16 may lack the range for an activation's argument, though it holds the result and the gradients.
    is_wide = keeps and (result.dtype == jnp.float16 or inputs.left.dtype == jnp.float32)
    results = _run(contraction, inputs, result.update(dtype=jnp.float32) if is_wide else result, keeps)
    results["result"] = results["result"].astype(result.dtype)
    output, *kept = (checkpoint_name(x, checkpoint_policies.MATMUL) for x in results.values())
    return output, _Saved(inputs, {name: None for name, x in primals.given().items() if x.perturbed}, tuple(kept))


def _gradients(contraction: Contraction, result: jax.ShapeDtypeStruct, saved: _Saved, cotangent: Any) -> tuple[Inputs]:
    inputs, grads = saved.inputs.given(), {}
    if not isinstance(cotangent, SymbolicZero):
        # The gradients of the sums with `right` and with `up`.
        sums_grads = [cotangent]
        if saved.kept:
            pullback = jax.vjp(functools.partial(activate, contraction.activation), *map(_widened, saved.kept))[1]
            sums_grads = list(pullback(_widened(cotangent)))
            if contraction.activation == "relu" and len(saved.kept) == 1 and cotangent.dtype == jnp.float16:
                # Exact, since the slope is 0 or 1. It keeps the gradients' products in float16.
                sums_grads = [sums_grads[0].astype(jnp.float16)]
        grads = _term_grads(contraction, result, saved, sums_grads[0])
        sums_grads[0] = _scaled(sums_grads[0], inputs, _SCALES)
        grads |= _operand_grads(contraction, saved, sums_grads)
    placed = {
        name: typed.shard_like(grad.astype(inputs[name].dtype), jax.typeof(inputs[name]).sharding.spec)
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
        product = _widened(argument_grad) * typed.shard_like(sums, jax.typeof(argument_grad).sharding.spec)
        spread |= {name: _scaled(product, inputs, tuple({*_SCALES} - {name})) for name in scales}
    return {
        name: grad.sum([axis for axis, size in enumerate(inputs[name].shape) if size == 1], keepdims=True)
        for name, grad in spread.items()
    }


def _operand_grads(contraction: Contraction, saved: _Saved, sums_grads: list[jax.Array]) -> dict[str, jax.Array]:
    inputs, grads = saved.inputs.given(), {}
    for name, sums_grad in zip(("right", "up"), sums_grads, strict=False):
        if name in saved.wanted:
            of_right = contraction.between("left", "result", name)
            grads[name] = _gradient(of_right, saved.inputs._replace(right=sums_grad), inputs[name])
        if "left" in saved.wanted:
            of_left = contraction.between("result", name, "left")
            share = _gradient(of_left, saved.inputs._replace(left=sums_grad, right=inputs[name]), inputs["left"])
            grads["left"] = grads["left"] + share if "left" in grads else share
    return grads


def _gradient(contraction: Contraction, factors: Inputs, primal: jax.Array) -> jax.Array:
    """`left @ right`, summed along the axes over which `vmap` has shared the primal. It may be wider than that."""
    left, right, rank = factors.left, factors.right, primal.ndim - len(contraction.result)
    mapped, shape = jnp.broadcast_shapes(left.shape[:rank], right.shape[:rank]), primal.shape
    shared = [axis for axis in range(rank) if primal.shape[axis] == 1]
    # Summing in the kernel takes a copy of both factors unless their depth comes first. A ragged depth has no room.
    depth = {*contraction.left} - {*contraction.result}
    copies = any({*axes[: len(depth)]} != depth for axes in (contraction.left, contraction.right))
    # Float16 has too little range for any value on the way to a gradient, so what is not float16 yet stays float32.
    wide = jnp.float32 if primal.dtype == jnp.float16 else None
    if factors.group_sizes is not None or (copies and math.prod(mapped + shape[rank:]) <= left.size + right.size):
        shape = mapped + shape[rank:]
    else:
        left, right = (
            _summed(x, [axis for axis in shared if other.shape[axis] == 1 != x.shape[axis]], wide)
            for x, other in ((left, right), (right, left))
        )
    if wide and not left.dtype == right.dtype == primal.dtype:
        grad = _in_tf32(contraction, Inputs(left, right, group_sizes=factors.group_sizes), shape)
    else:
        operands = Inputs(left.astype(primal.dtype), right.astype(primal.dtype), group_sizes=factors.group_sizes)
        dtype = wide if wide and shape != primal.shape else primal.dtype
        grad = _run(contraction, operands, jax.ShapeDtypeStruct(shape, dtype))["result"]
    return typed.shard_like(_summed(grad, shared if shape != primal.shape else []), jax.typeof(primal).sharding.spec)


def _in_tf32(contraction: Contraction, factors: Inputs, shape: tuple[int, ...]) -> jax.Array:
    """TF32 has float16's precision and float32's range. No scaling to float16 would serve every cotangent."""
    if contraction.implementation == "hopper":
        # That kernel takes no float32.
        contraction = dataclasses.replace(contraction, implementation="triton")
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


_contract.defvjp(_contract_and_save, _gradients, symbolic_zeros=True)
