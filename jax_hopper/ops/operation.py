"""A pure JAX primitive whose implementation is chosen when it is lowered. Its transform rules serve every op.

`custom_vjp` belongs outside it, with one operation for each direction. Kernels called straight from traced code would
break under remat, on Explicit meshes and under `check_vma`, and would tie a jitted function to one backend.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax._src import config, dispatch
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding

from jax_hopper.ops import sharding

type Arrays = Mapping[str, jax.Array]
type Types = Mapping[str, jax.ShapeDtypeStruct]
# Computes the results of the given types on one device.
type Leaf = Callable[[Arrays, Types], Arrays]


@dataclasses.dataclass(frozen=True)
class Backend:
    platform: str
    devices: Sequence[Any] | None


@dataclasses.dataclass(frozen=True)
class Axes:
    """Names each array's last axes. Those before are batch axes, equally many for all.

    An operand of size 1 along an axis is shared along it. Work along batch axes and `independent` ones can be split.
    """

    names: Mapping[str, tuple[str, ...]]
    independent: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class _Call:
    options: Hashable
    operands: tuple[str, ...]
    results: tuple[tuple[str, jax.ShapeDtypeStruct], ...]


class Operation:
    """Arrays pass by name. Both `axes` and `choose` are given the call's options first."""

    def __init__(
        self,
        name: str,
        axes: Callable[[Any], Axes],
        choose: Callable[[Any, Backend, Mapping[str, Any]], Leaf],
    ) -> None:
        self._axes, self._choose = axes, choose
        self._primitive = primitive = Primitive(name)
        primitive.multiple_results = True
        primitive.def_abstract_eval(self._result_types)
        primitive.def_impl(functools.partial(dispatch.apply_primitive, primitive))
        # As for `custom_partitioning` itself, which the lowering may call.
        dispatch.prim_requires_devices_during_lowering.add(primitive)
        batching.primitive_batchers[primitive] = self._batch
        ad.primitive_jvps[primitive] = _refuse_derivative
        mlir.register_lowering(primitive, functools.partial(self._lower, False))
        mlir.register_lowering(primitive, functools.partial(self._lower, True), platform="cuda")

    def __call__(self, options: Hashable, operands: Arrays, results: Types) -> dict[str, jax.Array]:
        call = _Call(options, tuple(operands), tuple(results.items()))
        return dict(zip(results, self._primitive.bind(*operands.values(), call=call), strict=True))

    def _layout(self, call: _Call, operands: Sequence[Any]) -> sharding.Layout:
        axes = self._axes(call.options)
        batch = tuple(f"batch{axis}" for axis in range(operands[0].ndim - len(axes.names[call.operands[0]])))
        named = (zip(call.operands, operands, strict=True), call.results)
        ins, outs = (tuple(sharding.Shape(batch + axes.names[name], x.shape) for name, x in side) for side in named)
        return sharding.Layout(ins, outs, batch + axes.independent)

    def _result_types(self, *operands: Any, call: _Call) -> list[jax.core.ShapedArray]:
        layout, mesh = self._layout(call, operands), sharding.mesh_of(operands)
        split = layout.split([operand.sharding.spec for operand in operands], mesh)
        return [
            jax.core.ShapedArray(
                result.shape,
                result.dtype,
                sharding=NamedSharding(mesh, shape.spec(split)),
                manual_axis_type=operands[0].manual_axis_type,
            )
            for (_, result), shape in zip(call.results, layout.results, strict=True)
        ]

    def _batch(self, operands: Sequence[jax.Array], axes: Sequence[int | None], *, call: _Call) -> Any:
        pairs = list(zip(operands, axes, strict=True))
        size = next(x.shape[axis] for x, axis in pairs if axis is not None)
        results = tuple((name, jax.ShapeDtypeStruct((size, *x.shape), x.dtype)) for name, x in call.results)
        leading = (x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs)
        return self._primitive.bind(*leading, call=dataclasses.replace(call, results=results)), [0] * len(results)

    def _lower(self, is_cuda: bool, ctx: mlir.LoweringRuleContext, *operands: Any, call: _Call) -> Any:
        context: Any = ctx.module_context.axis_context
        platform = "cuda" if is_cuda else (ctx.platforms or ctx.module_context.platforms)[0]
        backend = Backend(platform, getattr(context, "device_assignment", None))
        leaf = self._choose(call.options, backend, dict(zip(call.operands, ctx.avals_in, strict=True)))

        def on_shard(shapes: Sequence[tuple[int, ...]], *arrays: jax.Array) -> Sequence[jax.Array]:
            types = {n: jax.ShapeDtypeStruct(s, x.dtype) for (n, x), s in zip(call.results, shapes, strict=True)}
            with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
                results = leaf(dict(zip(call.operands, arrays, strict=True)), types)
            return [results[name] for name in types]

        layout = self._layout(call, ctx.avals_in)
        run = sharding.distribute(on_shard, layout, ctx.avals_in, getattr(context, "num_devices", 1))
        sides: tuple[Any, Any] = ctx.avals_in, ctx.avals_out
        # Leaves know nothing of the manual axes along which a value varies.
        ins, outs = ([jax.core.ShapedArray(x.shape, x.dtype, sharding=x.sharding) for x in side] for side in sides)
        with config._check_vma(False):
            return mlir.lower_fun(run, multiple_results=True)(ctx.replace(avals_in=ins, avals_out=outs), *operands)


def _refuse_derivative(*_: Any, **__: Any) -> Any:
    raise TypeError('jax_hopper has first reverse-mode derivatives only. For any other, pass implementation="xla".')
