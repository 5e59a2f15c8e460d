"""A product's derivatives, which are more products."""

import dataclasses
import functools
import math
import operator
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jax_hopper import checkpoint_policies
from jax_hopper.ops.matmul import fused
from jax_hopper.ops.matmul.contraction import Contraction, from_halves, halves, paired_like
from jax_hopper.ops.transforms import derivatives
from jax_hopper.ops.transforms.meshes import typed
from jax_hopper.ops.transforms.operation import Arrays, Types
from jax_hopper.spec.blocks import NARROW_TYPES
from jax_hopper.spec.matmul.params import SUMS, Inputs, activate, written

_SCALES = ("lhs_scale", "rhs_scale")


def contract(contraction: Contraction, inputs: Inputs, result: jax.ShapeDtypeStruct) -> jax.Array:
    return fused.run(contraction, inputs, {"result": result}, _with_derivatives)["result"]


def _with_derivatives(contraction: Contraction, inputs: Inputs, results: Types) -> Arrays:
    return derivatives.differentiable(_Passes(contraction, results["result"]), inputs.given(), ("result",))


@dataclasses.dataclass(frozen=True)
class _Passes:
    contraction: Contraction
    result: jax.ShapeDtypeStruct

    checkpoint = checkpoint_policies.MATMUL
    statistics = ()

    def forward(self, arrays: Arrays, saves: bool) -> Arrays:
        inputs, saves = Inputs(**arrays), saves and self.contraction.activation is not None
        # Float16 may lack the range for the pre-activation, though it holds the result and the gradients.
        is_wide = saves and (self.result.dtype == jnp.float16 or inputs.lhs.dtype == jnp.float32)
        like = self.result.update(dtype=jnp.float32) if is_wide else self.result
        names = written(inputs.up is not None or self.contraction.is_packed, saves)
        outputs = fused.run(self.contraction, inputs, dict.fromkeys(names, like))
        return {**outputs, "result": outputs["result"].astype(self.result.dtype)}

    def saved(self, outputs: Arrays) -> Arrays:
        return {name: x for name, x in outputs.items() if name in SUMS}

    def tangent(self, arrays: Arrays, saved: Arrays, tangents: Arrays) -> Arrays:
        """The pre-activation is linear in each input, and so is the product with `up`."""
        inputs, bare = Inputs(**arrays), self.contraction.for_derivative("tangent").of_sums
        # Only a term that is the whole tangent may be rounded.
        like = self.result if len(tangents) == 1 and not saved else self.result.update(dtype=jnp.float32)
        like = paired_like(like) if self.contraction.is_packed else like

        def terms(factors: Inputs, **moving: Any) -> list[jax.Array]:
            return [contract(bare, factors._replace(**{name: x}), like) for name, x in moving.items() if x is not None]

        gate = {name: tangents.get(name) for name in ("lhs", "rhs", *_SCALES)}
        parts = {"preactivation": terms(inputs._replace(up=None, bias=None), **gate)}
        if "bias" in tangents:
            parts["preactivation"].append(_widened(tangents["bias"]))
        if inputs.up is not None:
            parts["up_sums"] = terms(Inputs(inputs.lhs, inputs.up), lhs=tangents.get("lhs"), rhs=tangents.get("up"))
        sums = {name: functools.reduce(operator.add, own) for name, own in parts.items() if own}
        if not saved:
            return {"result": sums["preactivation"]}
        if self.contraction.is_packed:
            sums = dict(zip(SUMS, halves(sums["preactivation"]), strict=True))
        given = jax.tree.map(_widened, saved)
        moved = {name: derivatives.conformed(x, jax.typeof(given[name])) for name, x in sums.items()}
        return {**sums, "result": derivatives.tangent_of(self._activated, given, moved)}

    def backward(self, arrays: Arrays, saved: Arrays, cotangents: Arrays, names: tuple[str, ...]) -> Arrays:
        contraction, inputs = self.contraction.for_derivative("backward").of_sums, Inputs(**arrays)
        sums_grads = self._sums_grads(saved, cotangents) if saved else [cotangents["result"]]
        if self.contraction.is_packed:
            sums_grads = [from_halves(*sums_grads)]
        grads = _epilogue_grads(contraction, self.result, inputs, names, sums_grads[0])
        sums_grads[0] = _scaled(sums_grads[0], arrays, _SCALES)
        return grads | _operand_grads(contraction, inputs, names, sums_grads)

    def _sums_grads(self, saved: Arrays, cotangents: Arrays) -> list[jax.Array]:
        """The gradients of the sums with `rhs` and with `up`. A second derivative adds cotangents of their own."""
        result, pullback = jax.vjp(self._activated, jax.tree.map(_widened, saved))
        (grads,) = pullback(_widened(cotangents["result"]) if "result" in cotangents else jnp.zeros_like(result))
        if cotangents.keys() & saved.keys():
            grads = {name: x + _widened(cotangents[name]) if name in cotangents else x for name, x in grads.items()}
        elif self.contraction.activation == "relu" and len(saved) == 1 and self.result.dtype == jnp.float16:
            # Exact, since the slope is 0 or 1. It keeps the gradients' products in float16.
            return [grads["preactivation"].astype(jnp.float16)]
        return [grads[name] for name in SUMS if name in grads]

    def _activated(self, sums: Arrays) -> jax.Array:
        return activate(self.contraction.activation, **sums)


def _epilogue_grads(
    contraction: Contraction,
    result: jax.ShapeDtypeStruct,
    primals: Inputs,
    wanted: Collection[str],
    preactivation_grad: jax.Array,
) -> dict[str, jax.Array]:
    inputs, spread = primals.given(), {}
    if "bias" in wanted:
        spread["bias"] = _widened(preactivation_grad)
    if scales := [name for name in _SCALES if name in wanted]:
        # Scales are seldom learnt, so the sums are made again rather than kept.
        sums = contract(contraction, primals.bare(), result.update(dtype=jnp.float32))
        product = _widened(preactivation_grad) * typed.shard_like(sums, jax.typeof(preactivation_grad).sharding.spec)
        spread |= {name: _scaled(product, inputs, tuple({*_SCALES} - {name})) for name in scales}
    return {
        name: grad.sum([axis for axis, size in enumerate(inputs[name].shape) if size == 1], keepdims=True)
        for name, grad in spread.items()
    }


def _operand_grads(
    contraction: Contraction, primals: Inputs, wanted: Collection[str], sums_grads: list[jax.Array]
) -> dict[str, jax.Array]:
    inputs, grads = primals.given(), {}
    for name, sums_grad in zip(("rhs", "up"), sums_grads, strict=False):
        if name in wanted:
            of_rhs = contraction.between("lhs", "result", name)
            grads[name] = _gradient(of_rhs, primals._replace(rhs=sums_grad), inputs[name])
        if "lhs" in wanted:
            of_lhs = contraction.between("result", name, "lhs")
            share = _gradient(of_lhs, primals._replace(lhs=sums_grad, rhs=inputs[name]), inputs["lhs"])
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
    # Quantised weights stay as they are.
    is_narrow = rhs.dtype in NARROW_TYPES or bool(factors.blocks())
    if (
        factors.group_sizes is not None
        or is_narrow
        or (copies and math.prod(mapped + shape[rank:]) <= lhs.size + rhs.size)
    ):
        shape = mapped + shape[rank:]
    else:
        lhs, rhs = (
            _summed(x, [axis for axis in shared if other.shape[axis] == 1 != x.shape[axis]], wide)
            for x, other in ((lhs, rhs), (rhs, lhs))
        )
    if wide and not lhs.dtype == primal.dtype == (primal if is_narrow else rhs).dtype:
        grad = _in_tf32(contraction, factors.bare()._replace(lhs=lhs, rhs=rhs), shape)
    else:
        operands = factors.bare()._replace(
            lhs=lhs.astype(primal.dtype), rhs=rhs if is_narrow else rhs.astype(primal.dtype)
        )
        dtype = wide if wide and shape != primal.shape else primal.dtype
        grad = contract(contraction, operands, jax.ShapeDtypeStruct(shape, dtype))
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
    return contract(contraction, factors._replace(**rounded), jax.ShapeDtypeStruct(shape, jnp.float32))


def _summed(array: jax.Array, axes: list[int], dtype: Any = None) -> jax.Array:
    return array.sum(axes, dtype, keepdims=True) if axes else array


def _widened(array: jax.Array) -> jax.Array:
    return array.astype(jnp.float32)


def _scaled(array: jax.Array, inputs: Mapping[str, jax.Array], scales: tuple[str, ...]) -> jax.Array:
    for name in scales:
        if name in inputs:
            array = _widened(array) * _widened(inputs[name])
    return array
