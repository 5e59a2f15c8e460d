"""Joins the results of attention over separate sets of keys."""

import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_hopper.ops import checks
from jax_hopper.spec.attention import delta_error
from jax_hopper.spec.precision import wide_type


def merge_attention(*parts: tuple[ArrayLike, ArrayLike]) -> tuple[jax.Array, jax.Array]:
    """The output and the residual of attention over the keys of all the parts. It is plain JAX, under any transform.

    Each part is what `attention(..., return_residual=True)` returns for the same queries: an output of
    `[*batch, T, N, Dv]`, and a residual of `[*batch, T, N]`. Give `sinks` to one part only.
    """
    if not parts:
        raise ValueError("merge_attention needs at least one part, (output, residual), got none.")
    outputs: list[jax.Array] = []
    residuals: list[jax.Array] = []
    for index, part in enumerate(parts):
        output, residual = checks.pair(f"Part {index}", part, "(output, residual)")
        outputs.append(checks.floats(f"The output of part {index}", output))
        if (shape := outputs[-1].shape) != outputs[0].shape or len(shape) < 3:
            raise ValueError(f"The outputs must have one shape, [*batch, T, N, Dv], got {[x.shape for x in outputs]}.")
        name = f"The residual of part {index}"
        residual = checks.logits(name, residual, wide_type(outputs[-1].dtype))
        residuals.append(checks.shaped(name, residual, shape[:-1], "[*batch, T, N]"))
    dtype = jnp.result_type(*outputs)
    wide = [widened(x.astype(dtype)) for x in outputs]
    output, residual = combine(wide, [x.astype(wide[0].dtype) for x in residuals])
    return output.astype(dtype), residual.astype(jnp.float32)


def widened(array: jax.Array) -> jax.Array:
    return array.astype(wide_type(array.dtype))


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
