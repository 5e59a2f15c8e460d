"""Explicit and manual mesh axes, which show in an array's type."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_hopper.ops.transforms.meshes.layout import Layout, Split


def mesh_of(types: Sequence[Any]) -> Any:
    meshes = [operand.sharding.mesh for operand in types]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def mapped(program: Callable[..., Any], layout: Layout, split: Split, devices: Sequence[Any] | None) -> Any:
    """Runs `program` on each shard of the Explicit axes. Given `devices`, it can tell which they are."""
    mesh = split.mesh
    if devices is not None and not mesh.manual_axes:
        mesh = Mesh(np.reshape(devices, mesh.axis_sizes), mesh.axis_names, mesh.axis_types)
    ins, outs = (tuple(map(split.spec, side.values())) for side in (layout.operands, layout.results))
    run = jax.shard_map(
        program, mesh=mesh, axis_names=frozenset(mesh.explicit_axes), in_specs=ins, out_specs=outs, check_vma=False
    )
    return lambda *operands: run(*jax.reshard(operands, tuple(NamedSharding(split.mesh, spec) for spec in ins)))


def shard_like(array: jax.Array, spec: PartitionSpec) -> jax.Array:
    """Restores a sharding that is part of a type, as on Explicit meshes."""
    sharding = jax.typeof(array).sharding
    if not sharding.mesh.explicit_axes or sharding.spec == spec:
        return array
    return jax.reshard(array, NamedSharding(sharding.mesh, spec))


def varying(arrays: Any) -> frozenset[Any]:
    """The manual axes along which any of them varies, as far as `check_vma` has kept track."""
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in jax.tree.leaves(arrays)))


def vary_alike[Tree](arrays: Tree) -> Tree:
    """Inside `shard_map`, marks all as varying along the same axes, so that JAX sums a replicated one's gradient."""
    every = varying(arrays)

    def cast(x: jax.Array) -> jax.Array:
        missing = every - varying(x)
        return jax.lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x

    return jax.tree.map(cast, arrays)
