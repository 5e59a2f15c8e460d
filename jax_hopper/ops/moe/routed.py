"""A product in which each row chooses its matrix by an id. Its derivatives are more such products.

Rows come and go in the tokens' own order, and are sorted by expert only inside a device's part of the call. So a mesh
sorts nothing across devices. No scatter adds rows up, since it would do so in no fixed order.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_hopper import checkpoint_policies
from jax_hopper.ops.matmul.contraction import GROUPS, Contraction
from jax_hopper.ops.moe.arguments import HIDDEN
from jax_hopper.ops.moe.routing import Routing
from jax_hopper.ops.transforms import derivatives
from jax_hopper.ops.transforms.meshes import typed
from jax_hopper.ops.transforms.operation import Arrays, Axes, Operation, Types
from jax_hopper.ops.transforms.platform import Platform
from jax_hopper.spec import blocks
from jax_hopper.spec.broadcasting import sum_to
from jax_hopper.spec.matmul.params import RHS_BLOCKS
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
    # If the matrices are `rhs`, and quantised.
    block_scales: jax.Array | None = None
    zero_points: jax.Array | None = None

    def blocks(self) -> dict[str, jax.Array]:
        return {name: entries for name in RHS_BLOCKS if (entries := getattr(self, name)) is not None}


def product(contraction: Contraction, operands: Operands, shape: tuple[int, ...]) -> jax.Array:
    result = jax.ShapeDtypeStruct(shape, operands.lhs.dtype)
    if 0 in operands.lhs.shape + operands.rhs.shape + operands.experts.shape:
        return jnp.zeros_like(result)
    return _operation(contraction, typed.vary_alike(operands), {"result": result}, _with_derivatives)["result"]


def _on_device(platform: Platform, contraction: Contraction, operands: Operands, results: Types) -> Arrays:
    like, rank = results["result"], operands.experts.ndim
    rhs = blocks.with_axes_of(operands.rhs, operands.blocks().values(), rank)
    arrays: dict[str, Any] = {"lhs": operands.lhs, "rhs": rhs, "result": like}
    (matrices,) = (name for name in arrays if GROUPS in contraction.axes_of(name))
    shape = jnp.broadcast_shapes(operands.experts.shape, *(x.shape[:rank] for x in arrays.values()))
    routing = Routing.of(platform, contraction, operands.experts, operands.ids, shape, arrays[matrices].shape[:rank])
    # The arrays of rows, with first the one that has the rows of a matrix.
    others = (name for name in arrays if name != matrices)
    sides = sorted(others, key=lambda name: contraction.axes_of(matrices)[1] not in contraction.axes_of(name))
    if matrices == "result":
        return {"result": routing.between(*(routing.sorted(arrays[name]) for name in sides)).reshape(like.shape)}
    flat = arrays[matrices].reshape(-1, *(math.prod(arrays[name].shape[rank:]) for name in sides))
    is_transposed = sides[0] == "result"
    middle = arrays[sides[0]].ndim + 1

    def flattened(entries: jax.Array) -> jax.Array:
        entries = blocks.for_matrices(entries, rhs.shape, (range(rank + 1, middle), range(middle, rhs.ndim)))
        own = math.prod(entries.shape[rank + 1 : middle]), math.prod(entries.shape[middle:])
        return jnp.broadcast_to(entries, rhs.shape[: rank + 1] + entries.shape[rank + 1 :]).reshape(-1, *own)

    given = {name: flattened(entries) for name, entries in operands.blocks().items()}
    rows = routing.by_matrices(routing.sorted(arrays[sides[is_transposed]]), flat, is_transposed, given)["result"]
    return {"result": sum_to(rows.reshape(shape + like.shape[rank:]).astype(wide_type(rows.dtype)), like)}


def _axes(contraction: Contraction) -> Axes:
    names = {"lhs": contraction.lhs, "rhs": contraction.rhs, "result": contraction.result}
    names |= dict.fromkeys(RHS_BLOCKS, contraction.rhs)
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
            operands = Operands(**inputs)._replace(lhs=arrays[lhs], rhs=arrays[rhs])
            return product(contraction.between(lhs, rhs, name), operands, arrays[name].shape)

        factors = {"lhs": ("result", "rhs"), "rhs": ("lhs", "result")}
        return {name: gradient(*factors[name], name) for name in names}
