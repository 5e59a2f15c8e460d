"""Derivatives of any order, in either mode, for an op that has a pass of its own for each direction.

A `custom_vjp` has no forward mode, and a `custom_jvp` leaves JAX to transpose its rule. So this rule gives its tangents
by a linear primitive, which runs the tangent pass, and whose transpose runs the backward pass.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax._src import core, dispatch
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from jax_hopper.ops.transforms.meshes import typed

type Arrays = Mapping[str, jax.Array]


class Passes(Protocol):
    """An op, as a hashable value. A tangent, a cotangent or a gradient that is left out is zero.

    `tangent` and `backward` must themselves be differentiable.
    """

    @property
    def checkpoint(self) -> str:
        """The name by which a policy saves its outputs."""

    @property
    def statistics(self) -> tuple[str, ...]:
        """Outputs that only spare the other passes work. They have no tangents, so no derivative may read them."""

    def forward(self, inputs: Arrays, saves: bool) -> Arrays:
        """With `saves`, it also gives whatever the other passes need."""

    def saved(self, outputs: Arrays) -> Arrays: ...

    def tangent(self, inputs: Arrays, saved: Arrays, tangents: Arrays) -> Arrays: ...

    def backward(self, inputs: Arrays, saved: Arrays, cotangents: Arrays, names: tuple[str, ...]) -> Arrays:
        """The gradients of the named inputs."""


def differentiable(passes: Passes, inputs: Arrays, names: tuple[str, ...]) -> Arrays:
    """The named outputs of the forward pass."""
    return _forward(passes, names, dict(inputs))


def jvp_of(function: Callable[..., Any], primals: Sequence[jax.Array], tangents: Sequence[Any]) -> Any:
    """`jax.jvp`, but an argument whose tangent is a symbolic zero is held constant, so nothing is computed for it."""
    moving = _nonzero(dict(enumerate(tangents)))

    def of_moving(moved: dict[int, jax.Array]) -> Any:
        return function(*(moved.get(at, x) for at, x in enumerate(primals)))

    return jax.jvp(of_moving, [{at: primals[at] for at in moving}], [moving])


def tangent_of[Tree](function: Callable[[Arrays], Tree], arrays: Arrays, tangents: Mapping[str, Any]) -> Tree:
    """Likewise by name, where a tangent may also be left out."""
    by_position = [tangents.get(name) for name in arrays]
    return jvp_of(lambda *given: function(dict(zip(arrays, given, strict=True))), [*arrays.values()], by_position)[1]


def gradient_of(function: Callable[[Arrays], jax.Array], names: Sequence[str], result: str, arrays: Arrays) -> Arrays:
    """By the named arrays. The cotangent is among them, as `result`."""
    moving = {name: arrays[name] for name in names}
    grads: Arrays = jax.vjp(lambda moved: function({**arrays, **moved}), moving)[1](arrays[result])[0]
    return grads


def differentiated_as(plain: Callable[[Arrays], Arrays], fast: Callable[[Arrays], Arrays], arrays: Arrays) -> Arrays:
    """`fast(arrays)`, with the derivatives of `plain`, which computes the same."""
    function = jax.custom_jvp(fast)

    def rule(primals: Any, tangents: Any) -> tuple[Arrays, Arrays]:
        results, moved = function(*primals), tangent_of(plain, *primals, *tangents)
        return results, {name: conformed(moved[name], jax.typeof(x)) for name, x in results.items()}

    function.defjvp(rule, symbolic_zeros=True)
    return function(dict(arrays))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _forward(passes: Passes, names: tuple[str, ...] | None, inputs: Arrays) -> Arrays:
    """With no `names`, all that the other passes need too."""
    outputs = passes.forward(inputs, names is None)
    return {name: outputs[name] for name in names or outputs}


@functools.partial(_forward.defjvp, symbolic_zeros=True)
def _forward_rule(passes: Passes, names: tuple[str, ...] | None, primals: Any, tangents: Any) -> tuple[Arrays, Arrays]:
    (inputs,), moving = primals, _nonzero(*tangents)
    # Named out here, since a policy does not look inside a `custom_jvp`.
    outputs = checkpoint_name(_forward(passes, None, inputs), passes.checkpoint)
    types = {name: jax.typeof(outputs[name]).to_tangent_aval() for name in names or outputs}
    linear = _Linear(passes, tuple((name, x) for name, x in types.items() if name not in passes.statistics))
    moved: Mapping[str, Any] = _bind(linear, inputs, passes.saved(outputs), moving) if moving else {}
    return {name: outputs[name] for name in types}, {
        name: moved.get(name, SymbolicZero(x)) for name, x in types.items()
    }


def _nonzero[Key](arrays: Mapping[Key, Any]) -> dict[Key, jax.Array]:
    return {
        name: x
        for name, x in arrays.items()
        if not isinstance(x, SymbolicZero | ad.Zero | None) and x.dtype != jax.dtypes.float0
    }


def conformed(array: jax.Array | None, like: core.ShapedArray) -> jax.Array:
    """With that dtype, shape and sharding, which JAX demands of a tangent. None is zero."""
    if array is None:
        return ad.instantiate_zeros(ad.Zero(like))
    return typed.shard_like(jnp.broadcast_to(array.astype(like.dtype), like.shape), like.sharding.spec)


@dataclasses.dataclass(frozen=True)
class _Linear:
    """The map from an op's tangents to those of some outputs, and its transpose."""

    passes: Passes
    types: tuple[tuple[str, core.ShapedArray], ...]

    def tangent(self, inputs: Arrays, saved: Arrays, tangents: Arrays) -> Arrays:
        # The settings under which the call was made may have ended.
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            moved = self.passes.tangent(inputs, saved, tangents)
        return {name: conformed(moved.get(name), like) for name, like in self.types}

    def backward(self, inputs: Arrays, saved: Arrays, cotangents: Arrays, names: tuple[str, ...]) -> Arrays:
        grads = self.passes.backward(inputs, saved, cotangents, names)
        return {name: conformed(grads[name], jax.typeof(inputs[name])) for name in names if name in grads}


@dataclasses.dataclass(frozen=True)
class _Mapped:
    """The same under `vmap`. Tangents and cotangents are all mapped along their first axis."""

    inner: "_Linear | _Mapped"
    axis: Any
    tree: Any  # Of the inputs and the saved outputs.
    dims: tuple[int | None, ...]

    @property
    def types(self) -> tuple[tuple[str, Any], ...]:
        return tuple(
            (name, core.unmapped_aval(self.axis.size, 0, x, self.axis.explicit_mesh_axis))
            for name, x in self.inner.types
        )

    def tangent(self, *arrays: Arrays) -> Arrays:
        return self._over_axis(self.inner.tangent)(*arrays)

    def backward(self, *arrays: Arrays, names: tuple[str, ...]) -> Arrays:
        return self._over_axis(functools.partial(self.inner.backward, names=names))(*arrays)

    def _over_axis(self, function: Callable[..., Arrays]) -> Callable[..., Arrays]:
        in_axes = (*self.tree.unflatten(self.dims), 0)
        return jax.vmap(function, in_axes, axis_name=self.axis.name, spmd_axis_name=self.axis.spmd_name)


def _bind(linear: _Linear | _Mapped, inputs: Arrays, saved: Arrays, tangents: Arrays) -> Arrays:
    operands, tree = jax.tree.flatten((inputs, saved, tangents))
    return dict(zip(dict(linear.types), _linear_p.bind(*operands, linear=linear, tree=tree), strict=True))


def _run(*operands: jax.Array, linear: _Linear | _Mapped, tree: Any) -> list[jax.Array]:
    moved = linear.tangent(*tree.unflatten(operands))
    return [moved[name] for name, _ in linear.types]


def _run_live(*operands: jax.Array, **params: Any) -> list[jax.Array]:
    """Without the outputs that JAX computes beside their tangents."""
    traced = jax.make_jaxpr(functools.partial(_run, **params))(*operands)
    live, _ = partial_eval.dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), instantiate=True)
    return core.eval_jaxpr(live, traced.consts, *operands)


def _transpose(cotangents: Any, *operands: Any, linear: _Linear | _Mapped, tree: Any) -> list[jax.Array | None]:
    inputs, saved, tangents = tree.unflatten(operands)
    names = tuple(name for name, x in tangents.items() if ad.is_undefined_primal(x))
    given = _nonzero(dict(zip(dict(linear.types), cotangents, strict=True)))
    grads = linear.backward(inputs, saved, given, names=names) if given else {}
    return [None] * (len(operands) - len(tangents)) + [grads.get(name) for name in tangents]


def _batch(axis: Any, operands: Any, dims: Any, *, linear: _Linear | _Mapped, tree: Any) -> Any:
    if all(dim is None for dim in dims):
        return _linear_p.bind(*operands, linear=linear, tree=tree), [None] * len(linear.types)
    (*known, tangents), tangent_dims = tree.unflatten(operands), tree.unflatten(dims)[2]
    leading = {
        name: batching.bdim_at_front(x, tangent_dims[name], axis.size, axis.explicit_mesh_axis)
        for name, x in tangents.items()
    }
    mapped = _Mapped(linear, axis, jax.tree.structure(tuple(known)), tuple(dims[: -len(tangents)]))
    return list(_bind(mapped, known[0], known[1], leading).values()), [0] * len(linear.types)


def as_lowered(equation: Any) -> Any:
    """The jaxpr of the tangent pass that an equation stands for. None for any other equation."""
    if equation.primitive is not _linear_p:
        return None
    with equation.ctx.manager:
        return jax.make_jaxpr(functools.partial(_run_live, **equation.params))(*(x.aval for x in equation.invars)).jaxpr


_linear_p = Primitive("jax_hopper_tangent")
_linear_p.multiple_results = True
_linear_p.def_abstract_eval(lambda *_, linear, tree: [x for _, x in linear.types])
_linear_p.def_impl(functools.partial(dispatch.apply_primitive, _linear_p))
dispatch.prim_requires_devices_during_lowering.add(_linear_p)
ad.primitive_jvps[_linear_p] = lambda *pair, **params: jvp_of(functools.partial(_run, **params), *pair)
ad.primitive_transposes[_linear_p] = _transpose
batching.fancy_primitive_batchers[_linear_p] = _batch
mlir.register_lowering(_linear_p, mlir.lower_fun(_run_live, multiple_results=True))
