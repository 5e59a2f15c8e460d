"""A pure JAX primitive whose implementation is chosen when it is lowered. Its transform rules serve every op.

Kernels called straight from traced code would break under remat, on Explicit meshes and under `check_vma`, and would
tie a jitted function to one platform.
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
from jax.sharding import Mesh, NamedSharding

from jax_hopper.ops.transforms.derivatives import Arrays as Arrays
from jax_hopper.ops.transforms.derivatives import jvp_of
from jax_hopper.ops.transforms.meshes import auto, typed
from jax_hopper.ops.transforms.meshes.layout import Layout, Names, Split, count
from jax_hopper.ops.transforms.meshes.shard import Shard
from jax_hopper.ops.transforms.platform import Platform

type Types = Mapping[str, jax.ShapeDtypeStruct]
# From a call's options and operands, computes results of the given types.
type Compute = Callable[[Any, Any, Types], Arrays]
_OPERATIONS: dict[Primitive, "Operation"] = {}


@dataclasses.dataclass(frozen=True)
class Axes:
    """Names each array's last axes. Those before are batch axes, equally many for all, and independent.

    An operand of size 1 along an axis is shared along it. The other fields are as in `Layout`.
    """

    names: Mapping[str, Names]
    independent: Names
    positional: Names = ()


@dataclasses.dataclass(frozen=True)
class _Call:
    options: Hashable
    tree: Any  # Of the operands.
    names: Names
    results: tuple[tuple[str, jax.ShapeDtypeStruct], ...]
    with_derivatives: Compute | None = dataclasses.field(repr=False)


def add_up_shards(compute: Compute, shard: Shard, options: Any, operands: Any, results: Types) -> Arrays:
    return {name: shard.completed(name, x) for name, x in compute(options, operands, results).items()}


class Operation:
    """Operands are a pytree, in which each array is known by its own field's name. `compute` gets the same tree.

    `on_shard` makes a device's results, where there is more to that than adding up what the shards compute.
    """

    def __init__(
        self,
        name: str,
        axes: Callable[[Any], Axes],
        compute: Callable[[Platform, Any, Any, Types], Arrays],
        on_shard: Callable[[Compute, Shard, Any, Any, Types], Arrays] = add_up_shards,
    ) -> None:
        self._axes, self._compute, self._on_shard = axes, compute, on_shard
        self._primitive = primitive = Primitive(name)
        _OPERATIONS[primitive] = self
        primitive.multiple_results = True
        primitive.def_abstract_eval(self._result_types)
        primitive.def_impl(functools.partial(dispatch.apply_primitive, primitive))
        # As for `custom_partitioning` itself, which the lowering may call.
        dispatch.prim_requires_devices_during_lowering.add(primitive)
        batching.primitive_batchers[primitive] = self._batch
        ad.primitive_jvps[primitive] = _differentiate
        mlir.register_lowering(primitive, functools.partial(self._lower, False))
        mlir.register_lowering(primitive, functools.partial(self._lower, True), platform="cuda")

    def __call__(
        self, options: Hashable, operands: Any, results: Types, with_derivatives: Compute | None = None
    ) -> dict[str, jax.Array]:
        """`with_derivatives` computes the same through `derivatives`, and takes this call's place once differentiated.

        So it sees the axes that `vmap` has added by then, and can sum a shared operand's gradient inside a kernel.
        """
        leaves, tree = jax.tree.flatten_with_path(operands)
        names = tuple(jax.tree_util.keystr(path[-1:], simple=True) for path, _ in leaves)
        call = _Call(options, tree, names, tuple(results.items()), with_derivatives)
        return dict(zip(results, self._primitive.bind(*(x for _, x in leaves), call=call), strict=True))

    def _layout(self, call: _Call, operands: Sequence[Any]) -> Layout:
        axes = self._axes(call.options)
        batch = tuple(f"batch{axis}" for axis in range(operands[0].ndim - len(axes.names[call.names[0]])))
        ins, outs = (
            {name: tuple(zip(batch + axes.names[name], x.shape, strict=True)) for name, x in side}
            for side in (zip(call.names, operands, strict=True), call.results)
        )
        return Layout(ins, outs, batch + axes.independent, axes.positional)

    def _result_types(self, *operands: Any, call: _Call) -> list[jax.core.ShapedArray]:
        layout, mesh = self._layout(call, operands), typed.mesh_of(operands)
        split = layout.split([operand.sharding.spec for operand in operands], mesh)
        return [
            jax.core.ShapedArray(
                result.shape,
                result.dtype,
                sharding=NamedSharding(mesh, split.spec(layout.results[name])),
                manual_axis_type=operands[0].manual_axis_type,
            )
            for name, result in call.results
        ]

    def _batch(self, operands: Sequence[jax.Array], axes: Sequence[int | None], *, call: _Call) -> Any:
        pairs = list(zip(operands, axes, strict=True))
        size = next(x.shape[axis] for x, axis in pairs if axis is not None)
        results = tuple((name, jax.ShapeDtypeStruct((size, *x.shape), x.dtype)) for name, x in call.results)
        # With `spmd_axis_name`, the mapped operands have come to vary along one more axis.
        leading = typed.vary_alike([x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs])
        return self._primitive.bind(*leading, call=dataclasses.replace(call, results=results)), [0] * len(results)

    def _lower(self, is_cuda: bool, ctx: mlir.LoweringRuleContext, *operands: Any, call: _Call) -> Any:
        context: Any = ctx.module_context.axis_context
        platform = "cuda" if is_cuda else (ctx.platforms or ctx.module_context.platforms)[0]
        run = self._program(call, Platform(platform, _devices(context)), ctx.avals_in, context)
        ctx = ctx.replace(avals_in=_unvarying(ctx.avals_in), avals_out=_unvarying(ctx.avals_out))
        with config._check_vma(False):
            return mlir.lower_fun(run, multiple_results=True)(ctx, *operands)

    def _program(self, call: _Call, platform: Platform, types: Sequence[Any], context: Any) -> auto.Program:
        layout, mesh = self._layout(call, types), typed.mesh_of(types)

        def under(compute: Compute, split: Split) -> auto.Program:
            def run(*arrays: jax.Array) -> tuple[jax.Array, ...]:
                shard = Shard(layout, split)
                with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
                    operands = call.tree.unflatten(shard.operands(arrays))
                    wanted = {name: jax.ShapeDtypeStruct(shard.result_shape(name), x.dtype) for name, x in call.results}
                    results = self._on_shard(compute, shard, call.options, operands, wanted)
                return tuple(results[name] for name in wanted)

            return run

        def on_device(options: Any, operands: Any, results: Types) -> Arrays:
            computed = self._compute(platform, options, operands, results)
            return {name: computed[name] for name in results}

        if mesh.explicit_axes:
            # Each shard calls the operation again, which then meets any Auto axes.
            split = layout.split([operand.sharding.spec for operand in types], mesh)
            return typed.mapped(under(self, split), layout, split, platform.devices)
        sizes = _auto_sizes(context)
        if max(sizes, default=1) == 1:
            return under(on_device, Split(mesh, {}, {}))
        is_isolated = hasattr(context, "manual_axes") and count(context.manual_axes, context.mesh) > 1
        fingerprint = platform.fingerprint((self._primitive.name, call))
        return auto.partitioned(functools.partial(under, on_device), layout, sizes, is_isolated, fingerprint)


def as_lowered(equation: Any, platform: Platform) -> Any:
    """The jaxpr that an operation's equation is lowered as, with Auto axes whole. None for any other equation."""
    if equation.primitive not in _OPERATIONS:
        return None
    types = [x.aval for x in equation.invars]
    with equation.ctx.manager, config._check_vma(False):
        program = _OPERATIONS[equation.primitive]._program(equation.params["call"], platform, types, None)
        return jax.make_jaxpr(program)(*_unvarying(types)).jaxpr


def _unvarying(types: Sequence[Any]) -> list[jax.core.ShapedArray]:
    """Kernels know nothing of the manual axes along which a value varies."""
    return [jax.core.ShapedArray(x.shape, x.dtype, sharding=x.sharding) for x in types]


def _devices(context: Any) -> Sequence[Any] | None:
    mesh = getattr(context, "mesh", None)
    return tuple(mesh.devices.flat) if isinstance(mesh, Mesh) else getattr(context, "device_assignment", None)


def _auto_sizes(context: Any) -> Sequence[int]:
    """Of the mesh axes that XLA is left to partition. It can call back only where the devices are known."""
    if _devices(context) is None:
        return ()
    if hasattr(context, "manual_axes"):
        return [size for name, size in context.mesh.shape.items() if name not in context.manual_axes]
    return context.abstract_mesh.axis_sizes if context.abstract_mesh else [context.num_devices]


def _differentiate(primals: Sequence[jax.Array], tangents: Sequence[Any], *, call: _Call) -> Any:
    def results(*operands: jax.Array) -> list[jax.Array]:
        if call.with_derivatives is None:
            # A pass is differentiated as a whole, so its `custom_jvp` must have been inlined.
            raise NotImplementedError(
                "JAX 0.11 drops custom derivative rules inside a loop that it has differentiated, so it cannot "
                'differentiate a gradient of jax_hopper\'s kernels there. Use JAX 0.12, or implementation="xla".'
            )
        computed = call.with_derivatives(call.options, call.tree.unflatten(operands), dict(call.results))
        return [computed[name] for name, _ in call.results]

    return jvp_of(results, primals, tangents)
