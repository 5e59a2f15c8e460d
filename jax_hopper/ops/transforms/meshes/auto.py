"""Auto mesh axes, whose shardings only XLA knows. While it partitions a program, it calls back for a shard's code."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src.sharding_impls import parse_flatten_op_sharding
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from jax_hopper.ops.transforms.meshes.layout import Layout, Shape, Split

type Program = Callable[..., tuple[jax.Array, ...]]


def partitioned(
    under: Callable[[Split], Program], layout: Layout, sizes: Sequence[int], is_isolated: bool, fingerprint: str
) -> Program:
    """`sizes` are those of the Auto axes. Within manual ones XLA renumbers the devices, so shards are isolated.

    JAX's persistent cache can be told to overlook the callback, and then knows a call by its `fingerprint` alone.
    """
    # XLA may split a mesh axis between two of an array's, which no spec over the program's own mesh can say.
    factors = [prime for size in sizes for prime in _primes(size)]
    mesh = AbstractMesh(tuple(factors), tuple(f"factor{index}" for index in range(len(factors))))

    def partition(_: Any, operands: Any, __: Any) -> Any:
        split = layout.split([_spec(operand, mesh) for operand in operands], mesh, is_isolated)
        sides = (layout.results.values(), layout.operands.values())
        shardings = (tuple(NamedSharding(mesh, split.spec(x)) for x in side) for side in sides)
        return mesh, _as_manual(under(split)), *shardings

    whole = under(Split(mesh, {}, {}))
    call = custom_partitioning(lambda *operands: whole(*operands))
    call.def_partition(partition, decode_shardings=False, **_propagation(layout))

    def run(*operands: jax.Array) -> tuple[jax.Array, ...]:
        with set_xla_metadata(jax_hopper=fingerprint):
            return call(*operands)

    return run


def _as_manual(program: Program) -> Program:
    """The callback runs under the user's mesh, whose Explicit axes would leave annotations that nothing removes."""

    def run(*operands: jax.Array) -> tuple[jax.Array, ...]:
        mesh = jax.sharding.get_abstract_mesh()
        with jax.sharding.use_abstract_mesh(mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Manual))):
            return program(*operands)

    return run


def _primes(number: int) -> list[int]:
    least = next((divisor for divisor in range(2, math.isqrt(number) + 1) if number % divisor == 0), number)
    return [] if number == 1 else [least, *_primes(number // least)]


def _spec(operand: Any, mesh: AbstractMesh) -> PartitionSpec:
    try:
        return parse_flatten_op_sharding(operand.sharding._to_xla_hlo_sharding(operand.ndim), mesh)[0]
    except (AssertionError, KeyError, NotImplementedError, ValueError):
        # Its devices stand in some other order. XLA reshards it to whatever the callback asks for.
        return PartitionSpec()


def _propagation(layout: Layout) -> dict[str, Any]:
    """The arguments of `def_partition` that tell XLA how shardings pass between operands and results."""
    whole: list[str] = []  # In order of appearance, as Shardy demands.
    written = {axis for shape in layout.results.values() for axis, size in shape if size != 1}
    summed: dict[str, None] = {}

    def factor(axis: str, size: int) -> str:
        if axis not in layout.independent or size <= 1:
            whole.append(f"whole{len(whole)}")
            return whole[-1]
        # Key heads have a factor of their own. Tied to the query heads', it would be split and then gathered again.
        name = f"{axis}_{size}"
        summed.update({} if axis in written else {name: None})
        return name

    def factors(shapes: Sequence[Shape]) -> str:
        return ", ".join(" ".join(factor(*dimension) for dimension in shape) for shape in shapes)

    rule = f"{factors([*layout.operands.values()])} -> {factors([*layout.results.values()])}"
    return {"sharding_rule": rule, "need_replication_factors": tuple(whole), "reduction_factors": tuple(summed)}
