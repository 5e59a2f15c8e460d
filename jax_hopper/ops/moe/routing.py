"""One device's rows in the order of their experts, and the ragged products that read and write them by index."""

import dataclasses
import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_hopper.ops.matmul import layers
from jax_hopper.ops.matmul.contraction import Contraction
from jax_hopper.ops.transforms.platform import Platform
from jax_hopper.spec.matmul.params import Indices, Inputs, MatmulSpec
from jax_hopper.spec.matmul.unfused import take

# The fewest columns that the Hopper kernel takes.
NARROWEST = 8


class Rows(NamedTuple):
    """They are sorted, or `indices` sort them."""

    array: jax.Array  # [rows, columns].
    indices: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class Routing:
    platform: Platform
    contraction: Contraction  # For all but its axes.
    shape: tuple[int, ...]  # Of the rows, before they are flattened and sorted.
    order: jax.Array  # For each sorted row, its place in that shape.
    group_sizes: jax.Array

    @classmethod
    def of(
        cls,
        platform: Platform,
        contraction: Contraction,
        experts: jax.Array,
        own: jax.Array,
        shape: tuple[int, ...],
        stacks: tuple[int, ...],
    ) -> "Routing":
        """`experts` broadcast to `shape`, and so do the `own` ids of this device, but for their last axis.

        Matrices that `vmap` has put in `stacks` are more groups. A row with no expert goes past the last group.
        """
        count, experts = own.shape[-1], jnp.broadcast_to(experts - own[..., 0], shape)
        total = count * math.prod(stacks)
        ids = jnp.where((experts >= 0) & (experts < count), experts + count * _places(stacks), total)
        sizes = jnp.sum(ids.reshape(-1, 1) == _places((total,)), 0, jnp.int32)
        return cls(platform, contraction, ids.shape, jnp.argsort(ids.ravel(), stable=True).astype(jnp.int32), sizes)

    def sorted(self, array: jax.Array) -> Rows:
        leading, own = array.shape[: len(self.shape)], array.shape[len(self.shape) :]
        sources = jnp.broadcast_to(_places(leading), self.shape).ravel()
        indices = self.order if leading == self.shape else take(sources, self.order, 0)
        return Rows(array.reshape(math.prod(leading), math.prod(own)), indices)

    def by_matrices(
        self,
        rows: Rows,
        matrices: jax.Array,
        transposed: bool,
        others: Mapping[str, Any] = MappingProxyType({}),
        scatters: bool = True,
        **fields: Any,
    ) -> Mapping[str, jax.Array]:
        """`matrices` is [groups, K, N]. `others` are more of the spec's inputs, and `fields` more of its fields."""
        columns = matrices.shape[1 if transposed else 2] >> fields.get("is_packed", False)
        inputs = Inputs(rows.array[None], matrices, group_sizes=self.group_sizes, **others)
        indices = Indices(rows.indices, None, self.order if scatters else None)
        shape = 1, len(self.order), columns
        return self._run(inputs, shape, rhs_transposed=transposed, ragged="rows", indices=indices, **fields)

    def between(self, lhs: Rows, rhs: Rows) -> jax.Array:
        """For each group, the sum of the outer products of its rows."""
        inputs = Inputs(lhs.array[None], rhs.array[None], group_sizes=self.group_sizes)
        shape = len(self.group_sizes), lhs.array.shape[1], rhs.array.shape[1]
        indices = Indices(lhs.indices, rhs.indices)
        return self._run(inputs, shape, lhs_transposed=True, ragged="k", indices=indices)["result"]

    def totals(self, rows: jax.Array) -> jax.Array:
        """For each group, the sum of its sorted rows. It is a product, whose order of sums is fixed."""
        return self.between(Rows(jnp.ones((len(rows), NARROWEST), rows.dtype)), Rows(rows))[:, 0]

    def _run(self, inputs: Inputs, shape: tuple[int, ...], **fields: Any) -> Mapping[str, jax.Array]:
        float8 = None if self.contraction.float8 is None else (False, fields["ragged"] == "rows")
        spec = MatmulSpec(inputs, shape, inputs.lhs.dtype, self.contraction.precision, float8=float8, **fields)
        return layers.run(self.platform, self.contraction, spec)


def _places(shape: tuple[int, ...]) -> jax.Array:
    return jnp.arange(math.prod(shape), dtype=jnp.int32).reshape(shape)
