"""A product in which each row chooses its matrix by an id. Its derivatives are more such products.

Rows come and go in the tokens' own order, and are sorted by expert only inside a device's part of the call. So a mesh
sorts nothing across devices. Rows move by gathers alone, since a scatter would add them in no fixed order.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_hopper import checkpoint_policies
from jax_hopper.ops.matmul import layers
from jax_hopper.ops.matmul.contraction import GROUPS, RAGGED, Contraction, Names
from jax_hopper.ops.moe.arguments import HIDDEN
from jax_hopper.ops.transforms import derivatives
from jax_hopper.ops.transforms.meshes import typed
from jax_hopper.ops.transforms.operation import Arrays, Axes, Operation, Types
from jax_hopper.ops.transforms.platform import Platform
from jax_hopper.spec.matmul.params import Inputs
from jax_hopper.spec.precision import wide_type


class Operands(NamedTuple):
    """Of these two and the result, one holds matrices, whose axes begin with `GROUPS`, and the others hold rows.

    Each array begins with the axes of `experts`, and is shared along those where it has size 1. The result is the sum
    along those. An id outside the groups adds nothing.
    """

    lhs: jax.Array
    rhs: jax.Array
    experts: jax.Array
    ids: jax.Array  # Of the groups. They are sharded as the matrices are, and so tell a shard which rows are its own.


def product(contraction: Contraction, operands: Operands, shape: tuple[int, ...]) -> jax.Array:
    result = jax.ShapeDtypeStruct(shape, operands.lhs.dtype)
    if 0 in operands.lhs.shape + operands.rhs.shape + operands.experts.shape:
        return jnp.zeros_like(result)
    return _operation(contraction, typed.vary_alike(operands), {"result": result}, _with_derivatives)["result"]


class _Routing(NamedTuple):
    shape: tuple[int, ...]  # Of the rows, before they are flattened and sorted.
    order: jax.Array  # For each sorted row, its place in that shape.
    group_sizes: jax.Array

    @classmethod
    def of(cls, experts: jax.Array, matrices: tuple[int, ...], shape: tuple[int, ...]) -> "_Routing":
        """Matrices that `vmap` has stacked are more groups. A row with no expert goes past the last group."""
        stacks, count = matrices[: experts.ndim], matrices[experts.ndim]
        groups = math.prod(stacks) * count
        ids = jnp.where((experts >= 0) & (experts < count), experts + count * _places(stacks), groups)
        ids = jnp.broadcast_to(ids, shape).ravel()
        sizes = jnp.sum(ids[:, None] == _places((groups,)), 0, jnp.int32)
        return cls(shape, jnp.argsort(ids, stable=True).astype(jnp.int32), sizes)

    def sorted(self, rows: jax.Array) -> jax.Array:
        sources = jnp.broadcast_to(_places(rows.shape[: len(self.shape)]), self.shape).ravel()
        return _take(jax.lax.collapse(rows, 0, len(self.shape)), _take(sources, self.order))

    def unsorted(self, rows: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
        places = jnp.zeros_like(self.order).at[self.order].set(_places(self.order.shape), unique_indices=True)
        rows = _take(rows, places).reshape(self.shape + rows.shape[1:])
        axes = [axis for axis, size in enumerate(self.shape) if size != like.shape[axis]]
        return rows.sum(axes, wide_type(rows.dtype), keepdims=True).astype(like.dtype)


def _places(shape: tuple[int, ...]) -> jax.Array:
    return jnp.arange(math.prod(shape), dtype=jnp.int32).reshape(shape)


def _take(rows: jax.Array, places: jax.Array) -> jax.Array:
    return rows.at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _on_device(_: Platform, contraction: Contraction, operands: Operands, results: Types) -> Arrays:
    like, rank = results["result"], operands.experts.ndim
    shapes = {"lhs": operands.lhs.shape, "rhs": operands.rhs.shape, "result": like.shape}
    (matrices,) = (name for name in shapes if GROUPS in contraction.axes_of(name))
    shape = jnp.broadcast_shapes(operands.experts.shape, *(own[:rank] for own in shapes.values()))
    routing = _Routing.of(operands.experts - operands.ids[..., 0], shapes[matrices], shape)

    def ragged_axes(name: str) -> Names:
        return contraction.axes_of(name) if name == matrices else (RAGGED, *contraction.axes_of(name))

    def ragged_shape(name: str) -> tuple[int, ...]:
        own = shapes[name][rank:]
        return (len(routing.group_sizes), *own[1:]) if name == matrices else (len(routing.order), *own)

    lhs, rhs = (
        x.reshape(ragged_shape(name)) if name == matrices else routing.sorted(x)
        for name, x in (("lhs", operands.lhs), ("rhs", operands.rhs))
    )
    ragged = dataclasses.replace(
        contraction, lhs=ragged_axes("lhs"), rhs=ragged_axes("rhs"), result=ragged_axes("result")
    )
    inputs = Inputs(lhs, rhs, group_sizes=routing.group_sizes)
    sums = layers.product(ragged, inputs, like.update(shape=ragged_shape("result")))
    return {"result": sums.reshape(like.shape) if matrices == "result" else routing.unsorted(sums, like)}


def _axes(contraction: Contraction) -> Axes:
    names = {"lhs": contraction.lhs, "rhs": contraction.rhs, "result": contraction.result}
    # Split along `FEATURES`, weights that FSDP has sharded would lead XLA to gather the tokens.
    return Axes(names | {"experts": (), "ids": (GROUPS,)}, (GROUPS, HIDDEN))


_operation = Operation("jax_hopper_routed_matmul", _axes, _on_device)


def _with_derivatives(contraction: Contraction, operands: Operands, results: Types) -> Arrays:
    return derivatives.differentiable(_Passes(contraction, results["result"].shape), operands._asdict(), ("result",))


@dataclasses.dataclass(frozen=True)
class _Passes:
    contraction: Contraction
    shape: tuple[int, ...]

    checkpoint = checkpoint_policies.MATMUL
    statistics = ()

    def forward(self, inputs: Arrays, saves: bool) -> Arrays:
        return {"result": product(self.contraction, Operands(**inputs), self.shape)}

    def saved(self, outputs: Arrays) -> Arrays:
        return {}

    def tangent(self, inputs: Arrays, saved: Arrays, tangents: Arrays) -> Arrays:
        contraction = self.contraction.for_derivative("tangent")
        first, *rest = (
            product(contraction, Operands(**{**inputs, name: x}), self.shape) for name, x in tangents.items()
        )
        return {"result": sum(rest, first)}

    def backward(self, inputs: Arrays, saved: Arrays, cotangents: Arrays, names: tuple[str, ...]) -> Arrays:
        contraction, arrays = self.contraction.for_derivative("backward"), {**inputs, **cotangents}

        def gradient(lhs: str, rhs: str, name: str) -> jax.Array:
            operands = Operands(arrays[lhs], arrays[rhs], arrays["experts"], arrays["ids"])
            return product(contraction.between(lhs, rhs, name), operands, arrays[name].shape)

        factors = {"lhs": ("result", "rhs"), "rhs": ("lhs", "result")}
        return {name: gradient(*factors[name], name) for name in names}
