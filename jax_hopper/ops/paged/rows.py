"""Which sequence each row of a ragged array belongs to. Its sequences lie one after another."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_hopper.ops import checks


class Rows(NamedTuple):
    # For each sequence.
    counts: jax.Array
    starts: jax.Array
    # For each row. One past the last sequence has the index B.
    sequence: jax.Array
    place: jax.Array

    @classmethod
    def of(cls, counts: jax.Array, total: int) -> "Rows":
        stops, rows = jnp.cumsum(counts, dtype=jnp.int32), jnp.arange(total, dtype=jnp.int32)
        starts, sequence = stops - counts, (stops[None] <= rows[:, None]).sum(1, dtype=jnp.int32)
        return cls(counts, starts, sequence, rows - take(starts, sequence, 0))


def checked(query_lengths: Any, lengths: Any, name: str, total: int) -> tuple[Rows, jax.Array]:
    """The rows of the array `name`, and whether each sequence's lengths contradict each other."""
    counts, held = checks.positions("query_lengths", query_lengths), checks.positions("lengths", lengths)
    checks.shaped("query_lengths", counts, held.shape, "[B]")
    refuse_sharded(query_lengths=counts, lengths=held)
    if (known := checks.known(query_lengths)) is not None:
        _refuse_contradictions(known, checks.known(lengths), name, total)
    # A wild count must not wrap the sums.
    rows = Rows.of(jnp.clip(counts, 0, total + 1), total)
    return rows, (counts > held) | (rows.starts + rows.counts > total)


def refuse_sharded(**arrays: jax.Array) -> None:
    """Along their first axis, on an Explicit mesh."""
    for name, array in arrays.items():
        if jax.typeof(array).sharding.spec[0] is not None:
            raise ValueError(
                f"A ragged batch cannot be sharded along its sequences or its tokens, and {name} is "
                f"{jax.typeof(array).str_short()}. Give each device a batch of its own, inside shard_map."
            )


def _refuse_contradictions(counts: np.ndarray, lengths: np.ndarray | None, name: str, total: int) -> None:
    if (counts < 0).any():
        raise ValueError(f"query_lengths must not be negative, got {counts.min()} for sequence {counts.argmin()}.")
    if counts.sum() > total:
        raise ValueError(f"query_lengths add up to {counts.sum()}, but {name} has {total} rows.")
    if lengths is not None and (is_short := counts > lengths).any():
        at = is_short.argmax()
        raise ValueError(
            f"lengths must include the new tokens, but sequence {at} has a length of {lengths[at]} and "
            f"{counts[at]} in query_lengths."
        )


def take(array: jax.Array, indices: jax.Array, fill: Any) -> jax.Array:
    """Along the first axis. An index outside it, a negative one included, gives `fill`."""
    if len(array) == 0:
        return jnp.full(indices.shape + array.shape[1:], fill, array.dtype)
    return array.at[indices].get(mode="fill", fill_value=fill, wrap_negative_indices=False)
