"""Frees a traced scale's gradient from the rounding of the output.

A backward pass takes each query's `delta` from its rounded output. So the gradients of its logits, which should add up
to that of its residual, have a surplus that is spread as its weights are. The scale's gradient sums that over every
query, each time multiplied by a product that may be large, and under a sharp softmax little else is left of it.
"""

import jax
import jax.numpy as jnp

from jax_hopper.kernels.attention.problem import Inputs

# Calls that have only some of the keys give these, and the scale's gradient with the surplus still in it.
ROW_SUMS = "row_sums"
AXES = ("kinds_of_sum", "heads", "queries")


def row_sums(logit_grads: jax.Array, weighted_slopes: jax.Array) -> jax.Array:
    """Both are summed over keys and sinks, to [*batch, N, T]. A slope is a logit's derivative by the scale."""
    return jnp.stack([logit_grads, weighted_slopes], -3)


def row_sums_type(inputs: Inputs, dtype: jnp.dtype) -> jax.ShapeDtypeStruct:
    length, heads, _ = inputs.query.shape[-3:]
    return jax.ShapeDtypeStruct((*inputs.batch, 2, heads, length), dtype)


def surplus(sums: jax.Array, residual_grad: jax.Array | None) -> jax.Array:
    """What the scale's gradient has too much, for each sequence."""
    logit_grads, weighted_slopes = jnp.unstack(sums, axis=-3)
    if residual_grad is not None:
        logit_grads -= residual_grad.swapaxes(-1, -2).astype(sums.dtype)
    # The residual of a query that sees nothing is infinite, and its gradient may be anything.
    return (jnp.where(weighted_slopes == 0, 0, logit_grads) * weighted_slopes).sum((-2, -1))
