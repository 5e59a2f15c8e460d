"""Runs an operation on each device's shard, on every kind of mesh.

XLA would gather a custom call's operands onto every device. Here batch axes, and the axes that an operation declares
independent, keep their sharding. Any other sharding is gathered, which is slow but right.
"""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

# From each axis that is split to the mesh axes that split it.
type Split = Mapping[str, tuple[str, ...]]


@dataclasses.dataclass(frozen=True)
class Shape:
    """An array's whole shape, with a name for each axis."""

    axes: tuple[str, ...]
    sizes: tuple[int, ...]

    def spec(self, split: Split) -> PartitionSpec:
        return PartitionSpec(*(split.get(axis) if size != 1 else None for axis, size in self))

    def on_shard(self, split: Split, mesh: Any) -> tuple[int, ...]:
        return tuple(size // _count(split.get(axis, ()), mesh) if size != 1 else 1 for axis, size in self)

    def summed_over(self, split: Split) -> tuple[str, ...]:
        """The mesh axes along which shards hold partial sums of this result."""
        own = {axis for axis, size in self if size != 1}
        return tuple(name for axis, names in split.items() if axis not in own for name in names)

    def __iter__(self) -> Any:
        return zip(self.axes, self.sizes, strict=True)


@dataclasses.dataclass(frozen=True)
class Layout:
    """The shapes of one call."""

    operands: tuple[Shape, ...]
    results: tuple[Shape, ...]
    independent: tuple[str, ...]

    def _common_size(self, axis: str) -> int:
        """The most parts that `axis` can be cut into. Key heads, for one, are fewer than query heads."""
        return math.gcd(*(size for shape in self.operands for name, size in shape if name == axis and size != 1))

    def split(self, specs: Sequence[PartitionSpec], mesh: Any) -> Split:
        """Follows the first operand that is sharded along each independent axis."""
        split: dict[str, tuple[str, ...]] = {}
        for shape, spec in zip(self.operands, specs, strict=True):
            for (axis, size), entry in zip(shape, spec, strict=False):
                names = (entry,) if isinstance(entry, str) else tuple(entry or ())
                free = axis in self.independent and axis not in split and not set(names) & set().union(*split.values())
                if names and free and size != 1 and self._common_size(axis) % _count(names, mesh) == 0:
                    split[axis] = names
        return split

    def shardy_rule(self) -> dict[str, Any]:
        """The arguments of `def_partition` that tell XLA how shardings pass between operands and results."""
        whole: list[str] = []  # In order of appearance, as Shardy demands.
        sizes: dict[str, int] = {}

        def unsplit() -> str:
            whole.append(f"whole{len(whole)}")
            return whole[-1]

        def factors(axis: str, size: int) -> str:
            common = self._common_size(axis)
            if axis not in self.independent or size == 1 or common <= 1:
                return unsplit()
            if size == common:
                return axis
            rest = unsplit()
            sizes[rest] = size // common
            return f"({axis} {rest})"

        sides = (
            ", ".join(" ".join(factors(*axis) for axis in shape) for shape in side)
            for side in (self.operands, self.results)
        )
        rule = " -> ".join(sides)
        read, written = (dict.fromkeys(re.findall(r"\w+", side)) for side in rule.split("->"))
        summed = tuple(factor for factor in read if factor not in written and factor not in whole)
        return {"sharding_rule": rule, "need_replication_factors": tuple(whole), "reduction_factors": summed, **sizes}


# Takes the shapes of the results on this shard, and the operands.
type OnShard = Callable[..., Sequence[jax.Array]]


def distribute(on_shard: OnShard, layout: Layout, types: Sequence[Any], devices: int) -> Callable[..., Any]:
    """`types` are the operands' abstract values, which show the mesh and any Explicit sharding."""

    def under(split: Split, mesh: Any) -> Callable[..., tuple[jax.Array, ...]]:
        def run(*operands: jax.Array) -> tuple[jax.Array, ...]:
            results = on_shard(tuple(shape.on_shard(split, mesh) for shape in layout.results), *operands)
            partial_along = (shape.summed_over(split) for shape in layout.results)
            return tuple(
                jax.lax.psum(x, names) if names else x for x, names in zip(results, partial_along, strict=True)
            )

        return run

    def specs(shapes: Sequence[Shape], split: Split) -> tuple[PartitionSpec, ...]:
        return tuple(shape.spec(split) for shape in shapes)

    def partition(mesh: Any, operands: Any, results: Any) -> Any:
        split = layout.split([operand.sharding.spec for operand in operands], mesh)
        sides = (specs(layout.results, split), specs(layout.operands, split))
        return mesh, under(split, mesh), *(tuple(NamedSharding(mesh, spec) for spec in side) for side in sides)

    mesh = mesh_of(types)
    if mesh.explicit_axes:
        split = layout.split([operand.sharding.spec for operand in types], mesh)
        in_specs = specs(layout.operands, split)
        mapped = jax.shard_map(
            under(split, mesh),
            mesh=mesh,
            axis_names=frozenset(mesh.explicit_axes),
            in_specs=in_specs,
            out_specs=specs(layout.results, split),
            check_vma=False,
        )
        return lambda *operands: mapped(*jax.reshard(operands, tuple(NamedSharding(mesh, s) for s in in_specs)))
    whole = under({}, mesh)
    if devices == 1 or mesh.manual_axes:
        return whole
    partitioned = custom_partitioning(lambda *operands: whole(*operands))
    partitioned.def_partition(partition, **layout.shardy_rule())
    return partitioned


def mesh_of(types: Sequence[Any]) -> Any:
    meshes = [operand.sharding.mesh for operand in types]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def shard_like(array: jax.Array, spec: PartitionSpec) -> jax.Array:
    """Restores a sharding that is part of a type, as on Explicit meshes."""
    sharding = jax.typeof(array).sharding
    if not sharding.mesh.explicit_axes or sharding.spec == spec:
        return array
    return jax.reshard(array, NamedSharding(sharding.mesh, spec))


def vary_alike[Tree](arrays: Tree) -> Tree:
    """Inside `shard_map`, marks all as varying along the same axes, so that JAX sums a replicated one's gradient."""
    varying = frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in jax.tree.leaves(arrays)))

    def cast(x: jax.Array) -> jax.Array:
        missing = varying - jax.typeof(x).manual_axis_type.varying
        return jax.lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x

    return jax.tree.map(cast, arrays)


def _count(names: Sequence[str], mesh: Any) -> int:
    return math.prod(mesh.shape[name] for name in names)
