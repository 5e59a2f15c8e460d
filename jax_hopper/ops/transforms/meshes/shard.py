"""One device's part of a call, as seen from inside `shard_map` or a partition callback."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp

from jax_hopper.ops.transforms.meshes.layout import Layout, Shape, Split, count


@dataclasses.dataclass(frozen=True)
class Shard:
    layout: Layout
    split: Split

    def span(self, axis: str) -> tuple[jax.Array, jax.Array]:
        """Where its work starts and stops along an axis that is split."""
        index, size = jax.lax.axis_index(self.split.along[axis]), self.split.size(axis, self.layout.sizes(axis)[-1])
        return index * size, (index + 1) * size

    def is_partial(self, result: str) -> bool:
        return bool(self.split.shared_over(self.layout.results[result]))

    def operands(self, arrays: Sequence[jax.Array]) -> Iterator[jax.Array]:
        """Of each array that is split less finely than the work, only the entries that this shard reads."""
        for array, shape in zip(arrays, self.layout.operands.values(), strict=True):
            for position, entries in self._entries(shape):
                array = jnp.take(array, entries, position, mode="clip")
            yield array

    def result_shape(self, result: str) -> tuple[int, ...]:
        narrowed = {position: len(entries) for position, entries in self._entries(self.layout.results[result])}
        return tuple(narrowed.get(at, self.split.size(*axis)) for at, axis in enumerate(self.layout.results[result]))

    def completed(self, result: str, array: jax.Array) -> jax.Array:
        """From an array of `result_shape`, adds up what the shards have each made of the same entries."""
        shape = self.layout.results[result]
        for position, entries in self._entries(shape):
            sizes = (*array.shape[:position], self.split.size(*shape[position]), *array.shape[position + 1 :])
            array = jnp.zeros(sizes, array.dtype).at[(*[slice(None)] * position, entries)].add(array)
        if not (names := self.split.shared_over(shape)):
            return array
        # On a CPU, XLA ends the process over a 16-bit sum that leaves Auto axes to it.
        is_mixed = self.split.mesh.explicit_axes and self.split.mesh.auto_axes
        wide = jnp.promote_types(array.dtype, jnp.float32) if is_mixed else array.dtype
        return jax.lax.psum(array.astype(wide), names).astype(array.dtype)

    def _entries(self, shape: Shape) -> Iterator[tuple[int, jax.Array]]:
        """Where a shard cuts a run short, entries repeat, so that each still serves equally many."""
        for position, (axis, size) in enumerate(shape):
            if size != 1 and (rest := self.split.along.get(axis, ())[len(self.split.kept.get((axis, size), ())) :]):
                longest = self.layout.sizes(axis)[-1]
                own, run = longest // count(self.split.along[axis], self.split.mesh), longest // size
                places = jnp.arange(0, own, math.gcd(own, run), dtype=jnp.int32)
                yield position, (jax.lax.axis_index(rest) * own + places) // run
