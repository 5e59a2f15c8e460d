"""The sizes of a call, which the shapes of its other arguments must fit."""

import dataclasses

import jax

from jax_hopper.ops import checks


@dataclasses.dataclass(frozen=True)
class Sizes:
    batch: tuple[int, ...]
    heads: int
    queries: int
    keys: int
    size: int

    def shaped(self, name: str, array: jax.Array, axes: str = "") -> jax.Array:
        """`axes` are those after the batch, among N, T and S."""
        return checks.shaped(name, self._unbatched(array, axes), *self._expected(axes))

    def broadcastable(self, name: str, array: jax.Array, axes: str = "") -> jax.Array:
        return checks.broadcastable(name, self._unbatched(array, axes), *self._expected(axes))

    def shared(self, array: jax.Array) -> jax.Array:
        """Adds the batch axes to an array that is the same for the whole batch."""
        return array.reshape((1,) * len(self.batch) + array.shape)

    def _expected(self, axes: str) -> tuple[tuple[int, ...], str]:
        sizes = {"N": self.heads, "T": self.queries, "S": self.keys}
        return (*self.batch, *(sizes[axis] for axis in axes)), f"[{', '.join(['*batch', *axes])}]"

    def _unbatched(self, array: jax.Array, axes: str) -> jax.Array:
        """To `jax.nn`, a call with no batch axis is a batch of one."""
        return array.squeeze(0) if not self.batch and array.ndim == len(axes) + 1 and array.shape[0] == 1 else array
