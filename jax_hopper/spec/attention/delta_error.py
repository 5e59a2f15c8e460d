"""Frees gradients from the error in each query's `delta`, which a backward pass takes from the output.

The gradients of a query's logits should add up to that of its residual. An error in `delta` gives them an excess that
is spread as its weights are. The query's gradient then gains the excess times the weighted mean of its keys, and the
scale's gains it times the weighted mean of its products. Either mean can be far larger than the gradient.

The output's remainder makes the excess small enough for a 16-bit query. It is measured and taken out for a wider one,
which has no remainder, and for a traced scale, which sums it over every query.
"""

import jax
import jax.numpy as jnp

from jax_hopper.spec.attention.params import Inputs, has_remainder
from jax_hopper.spec.broadcasting import sum_to
from jax_hopper.spec.precision import wide_type

# Sums over each query's keys. The last two are the derivatives of its residual by the scale and by the query.
LOGIT_GRADS, SCALE_SLOPES, QUERY_SLOPES = "logit_grads", "scale_slopes", "query_slopes"
AXES = {**dict.fromkeys((LOGIT_GRADS, SCALE_SLOPES), ("heads", "queries")), QUERY_SLOPES: ("queries", "heads", "size")}


def types(inputs: Inputs, batch: tuple[int, ...], of_scale: bool) -> dict[str, jax.ShapeDtypeStruct]:
    """Of the sums that a call needs. One that has only some of the keys gives them to its caller."""
    (length, heads, size), dtype = inputs.query.shape[-3:], wide_type(inputs.query.dtype)
    per_query = jax.ShapeDtypeStruct((*batch, heads, length), dtype)
    slopes = {SCALE_SLOPES: per_query} if of_scale else {}
    if not has_remainder(inputs):
        # The excess is so small that a rough slope will do.
        slopes[QUERY_SLOPES] = jax.ShapeDtypeStruct((*batch, length, heads, size), jnp.bfloat16)
    return {LOGIT_GRADS: per_query, **slopes} if slopes else {}


def excess_of(logit_grads: jax.Array, residual_grad: jax.Array | None) -> jax.Array:
    """[*batch, heads, queries], from the sums over all the keys and any sink."""
    return logit_grads if residual_grad is None else logit_grads - residual_grad.mT.astype(logit_grads.dtype)


def removed(grads: dict[str, jax.Array], residual_grad: jax.Array | None) -> dict[str, jax.Array]:
    """The gradients alone, from gradients and sums over all the keys."""
    kept = {name: x for name, x in grads.items() if name not in AXES}
    if LOGIT_GRADS not in grads:
        return kept
    excess = excess_of(grads[LOGIT_GRADS], residual_grad)
    if SCALE_SLOPES in grads:
        terms = _times(excess, grads[SCALE_SLOPES]).sum((-2, -1))
        kept["scale"] -= sum_to(terms, jax.ShapeDtypeStruct(kept["scale"].shape, kept["scale"].dtype))
    if QUERY_SLOPES in grads:
        terms = _times(excess.swapaxes(-1, -2)[..., None], grads[QUERY_SLOPES])
        kept["query"] -= sum_to(terms, jax.ShapeDtypeStruct(kept["query"].shape, kept["query"].dtype))
    return kept


@jax.custom_jvp
def tracking_mean(shift: jax.Array, scores: jax.Array, weights: jax.Array) -> jax.Array:
    """A softmax ignores its shift. One that moves with the scores' weighted mean has autodiff take out the excess."""
    return shift


tracking_mean.defjvps(None, lambda tangent, _, __, ___, weights: (weights * tangent).sum(-1, keepdims=True), None)


def _times(excess: jax.Array, slopes: jax.Array) -> jax.Array:
    # The residual of a query that sees nothing is infinite, and its gradient may be anything.
    return jnp.where(slopes == 0, 0, excess) * slopes.astype(excess.dtype)
