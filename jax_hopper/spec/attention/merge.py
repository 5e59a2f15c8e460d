"""Joins the results of attention over separate sets of keys, in plain JAX."""

import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_hopper.spec.attention import delta_error
from jax_hopper.spec.attention.params import Saved


def combine(outputs: Sequence[jax.Array], log_sums: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """No step makes a NaN, even where no part has seen a key."""
    row_max = functools.reduce(jnp.maximum, log_sums)
    empty = row_max == -jnp.inf
    row_max = jax.lax.stop_gradient(jnp.where(empty, 0, row_max))
    scores = jnp.where(empty[..., None], 0, jnp.stack(log_sums, -1))
    row_max = delta_error.tracking_mean(row_max[..., None], scores, jax.nn.softmax(scores))[..., 0]
    weights = [jnp.exp(log_sum - row_max) for log_sum in log_sums]
    row_sum = jnp.where(empty, 1, functools.reduce(operator.add, weights))
    terms = (output * (weight / row_sum)[..., None] for output, weight in zip(outputs, weights, strict=True))
    return functools.reduce(operator.add, terms), jnp.where(empty, -jnp.inf, row_max + jnp.log(row_sum))


def merged(unit: float, parts: list[Saved]) -> Saved:
    """Under the shift of the heaviest, which keeps huge scores as exact as they are in one part."""
    heaviest, shifts = parts[0].log_sums, parts[0].shifts
    for part in parts[1:]:
        is_heavier = part.log_sums + (part.shifts - shifts) * unit > heaviest
        heaviest, shifts = jnp.where(is_heavier, part.log_sums, heaviest), jnp.where(is_heavier, part.shifts, shifts)
    log_sums = [(part.log_sums + (part.shifts - shifts) * unit).swapaxes(-1, -2) for part in parts]
    output, log_sum = combine([part.mean() for part in parts], log_sums)
    return Saved(output, log_sum.swapaxes(-1, -2), shifts)
