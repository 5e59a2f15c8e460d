"""The named axes of a call's arrays, and which mesh axes split each."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jax.sharding import PartitionSpec

type Names = tuple[str, ...]
# Each axis of an array, by name and whole size.
type Shape = tuple[tuple[str, int], ...]


@dataclasses.dataclass(frozen=True)
class Layout:
    """An array that is shorter than others along an axis has one entry for each run of theirs, as key heads do.

    Work can be split along `independent` axes. Along those that are `positional` too, a shard needs to know its place.
    """

    operands: Mapping[str, Shape]
    results: Mapping[str, Shape]
    independent: Names
    positional: Names

    def sizes(self, axis: str) -> list[int]:
        """Those that arrays have along `axis`, but for 1, in rising order."""
        dimensions = itertools.chain(*self.operands.values(), *self.results.values())
        return sorted({size for name, size in dimensions if name == axis and size != 1})

    def split(self, specs: Sequence[PartitionSpec], mesh: Any, is_isolated: bool = False) -> "Split":
        """Follows the first operand that is sharded along each independent axis. Any other sharding is gathered.

        An isolated shard can neither reach the others nor know its place among them.
        """
        given = [
            (axis, size, (entry,) if isinstance(entry, str) else tuple(entry))
            for shape, spec in zip(self.operands.values(), specs, strict=True)
            for (axis, size), entry in zip(shape, spec, strict=False)
            if entry and size != 1
        ]
        along: dict[str, Names] = {}
        for axis, size, names in given:
            is_free = axis in self.independent and axis not in along and set(names).isdisjoint(_all(along))
            parts = count(names, mesh)
            if is_free and size % parts == 0 and (not is_isolated or self._stands_alone(axis, parts)):
                along[axis] = names

        def kept(axis: str, size: int) -> Names:
            """An array with too few entries for every shard stays as it is, if each shard then has those it needs."""
            choices = (along[axis], *(names for *own, names in given if own == [axis, size]), ())
            return next(x for x in choices if x == along[axis][: len(x)] and size % count(x, mesh) == 0)

        return Split(mesh, along, {(axis, size): kept(axis, size) for axis in along for size in self.sizes(axis)})

    def _stands_alone(self, axis: str, parts: int) -> bool:
        is_summed = any(dict(shape).get(axis, 1) == 1 for shape in self.results.values())
        return not is_summed and axis not in self.positional and self.sizes(axis)[0] % parts == 0


@dataclasses.dataclass(frozen=True)
class Split:
    mesh: Any
    along: Mapping[str, Names]  # The mesh axes that split the work.
    kept: Mapping[tuple[str, int], Names]  # The first of them, or all, that split an array of that size.

    def spec(self, shape: Shape) -> PartitionSpec:
        return PartitionSpec(*(self.kept.get(dimension) or None for dimension in shape))

    def size(self, axis: str, whole: int) -> int:
        return whole // count(self.kept.get((axis, whole), ()), self.mesh)

    def shared_over(self, shape: Shape) -> Names:
        """The mesh axes along which shards that do different work hold the same part of this array."""
        own = {name for dimension in shape for name in self.kept.get(dimension, ())}
        return tuple(name for name in _all(self.along) if name not in own)


def count(names: Sequence[str], mesh: Any) -> int:
    return math.prod(mesh.shape[name] for name in names)


def _all(along: Mapping[str, Names]) -> Iterator[str]:
    return itertools.chain(*along.values())
