"""The loss's arrays as stacks of tokens, and the loop over chunks of those."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_hopper.ops.transforms.operation import Arrays

_TILE = 128
# Each chunk reads `w` twice and adds to its gradient, so smaller ones would be bound by memory.
_SMALL_CHUNK = 1024


class Stacks(NamedTuple):
    """Arrays have the same leading axes. Those along which `vmap` maps a matrix count stacks, and the others tokens."""

    leading: tuple[int, ...]
    stacked: tuple[int, ...]

    @classmethod
    def of(cls, rank: int, matrices: Sequence[Any], others: Sequence[Any]) -> "Stacks":
        leading = jnp.broadcast_shapes(*(x.shape[:rank] for x in (*matrices, *others)))
        return cls(leading, tuple(axis for axis in range(rank) if any(x.shape[axis] != 1 for x in matrices)))

    @property
    def _matrices(self) -> tuple[int, ...]:
        return tuple(size if axis in self.stacked else 1 for axis, size in enumerate(self.leading))

    @property
    def _tokens(self) -> tuple[int, ...]:
        return tuple(size for axis, size in enumerate(self.leading) if axis not in self.stacked)

    def rows(self, array: jax.Array) -> jax.Array:
        """As [stacks, tokens, columns], with one column for a number."""
        own = array.shape[len(self.leading) :]
        whole = jnp.moveaxis(jnp.broadcast_to(array, self.leading + own), self.stacked, range(len(self.stacked)))
        return whole.reshape(math.prod(self._matrices), math.prod(self._tokens), math.prod(own))

    def from_rows(self, rows: jax.Array) -> jax.Array:
        whole = rows.reshape(*(self.leading[axis] for axis in self.stacked), *self._tokens, rows.shape[-1])
        return jnp.moveaxis(whole, range(len(self.stacked)), self.stacked)

    def matrices(self, array: jax.Array) -> jax.Array:
        """One that all stacks share stays one."""
        leading = array.shape[:-2] if math.prod(array.shape[:-2]) == 1 else self._matrices
        return jnp.broadcast_to(array, leading + array.shape[-2:]).reshape(math.prod(leading), *array.shape[-2:])

    def from_matrices(self, matrices: jax.Array) -> jax.Array:
        return matrices.reshape(self._matrices + matrices.shape[-2:])


def chunk_size(x: jax.Array) -> int:
    """A chunk's logits are no more than half of all, nor much larger than `w`."""
    tokens, features = x.shape[1:]
    chunks = max(2, -(-tokens // max(features, _SMALL_CHUNK)))
    return max(-(-tokens // (chunks * _TILE)), 1) * _TILE


def scan(step: Callable[[Any, Arrays], tuple[Any, Arrays]], rows: Arrays) -> tuple[Any, Arrays]:
    """The first chunk may be smaller than the others, and is given None as its carry."""
    (stacks, tokens, _), size = rows["x"].shape, chunk_size(rows["x"])
    # Checkpointed, or a second derivative would keep every chunk's logits.
    step, later = jax.checkpoint(step), max(tokens - 1, 0) // size
    carry, first = step(None, {name: x[:, : tokens - later * size] for name, x in rows.items()})
    if not later:
        return carry, first
    rest = {name: x[:, -later * size :].reshape(stacks, later, size, x.shape[2]) for name, x in rows.items()}
    # XLA must be done with the first chunk's logits before it makes more.
    carry, first, rest = jax.lax.optimization_barrier((carry, first, rest))
    carry, results = jax.lax.scan(step, carry, {name: x.swapaxes(0, 1) for name, x in rest.items()})
    return carry, {
        name: jnp.concatenate([first[name], jax.lax.collapse(x.swapaxes(0, 1), 1, 3)], 1) for name, x in results.items()
    }
