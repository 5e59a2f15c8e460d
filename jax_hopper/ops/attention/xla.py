"""Attention in plain JAX. It is the definition that the kernels follow, and it holds all T x S scores in memory."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_hopper.kernels.attention import problem
from jax_hopper.kernels.attention.problem import Cotangents, Inputs, Options, Outputs, Saved, Wanted


class Einsums(NamedTuple):
    """Flax's hooks for the two products."""

    scores: Callable[..., jax.Array] | None = None
    values: Callable[..., jax.Array] | None = None


_NO_HOOKS = Einsums()


def forward(options: Options, inputs: Inputs, einsums: Einsums = _NO_HOOKS) -> Outputs:
    weights, log_sums = softmax(options, inputs, einsums)
    if inputs.query_noise is not None and inputs.key_noise is not None:
        kept = _survives_dropout(inputs.query_noise, inputs.key_noise, options.dropout_rate)
        weights = jnp.where(kept, weights * problem.dropout_gain(options.dropout_rate), 0)
    value = _zero_past(inputs.value, inputs.key_length)
    weights = weights.astype(value.dtype)
    heads = inputs.query.shape[-2]
    if einsums.values:
        output = einsums.values("...hqk,...khd->...qhd", weights, _repeat_heads(value, heads))
    else:
        output = _einsum(options, "...kgts,...skd->...tkgd", _group(weights, -3, value), value)
        output = output.reshape(*output.shape[:-3], heads, value.shape[-1])
    output = _zero_past(output.astype(value.dtype), inputs.query_length)
    log_sums = log_sums.astype(jnp.float32)
    outputs = Outputs(output, log_sums.swapaxes(-1, -2), log_sums, jnp.zeros_like(log_sums))
    rank = len(batch := inputs.batch)
    return Outputs(*(x if x.shape[:rank] == batch else jnp.broadcast_to(x, batch + x.shape[rank:]) for x in outputs))


def backward(
    options: Options, inputs: Inputs, saved: Saved, cotangents: Cotangents, wanted: Wanted
) -> dict[str, jax.Array]:
    del saved  # The weights are recomputed whole.

    def results(primals: dict[str, jax.Array]) -> Cotangents:
        output, residual, *_ = forward(options, inputs._replace(**primals))
        return Cotangents(output, None if cotangents.residual is None else residual)

    given = inputs.given()
    like, pullback = jax.vjp(results, {name: jnp.broadcast_to(given[name], x.shape) for name, x in wanted.items()})
    return pullback(jax.tree.map(lambda x, y: jnp.broadcast_to(x, y.shape), cotangents, like))[0]


def softmax(options: Options, inputs: Inputs, einsums: Einsums = _NO_HOOKS) -> tuple[jax.Array, jax.Array]:
    """The weights, [*batch, N, T, S], and the log of their denominator. No step makes a NaN, even to discard it."""
    scores = _scores(options, inputs, einsums)
    for visible in _restrictions(options, inputs):
        scores = jnp.where(visible, scores, -jnp.inf)
    top = scores.max(-1, keepdims=True, initial=-jnp.inf)
    sinks = None if inputs.sinks is None else inputs.sinks.astype(scores.dtype)[..., None, None]
    if sinks is not None:
        top = jnp.maximum(top, sinks)
    empty = top == -jnp.inf
    top = jax.lax.stop_gradient(jnp.where(empty, 0, top))
    weights = jnp.exp(scores - top)
    total = weights.sum(-1, keepdims=True)
    if sinks is not None:
        total += jnp.exp(sinks - top)
    total = jnp.where(empty, 1, total)
    return weights / total, jnp.where(empty, -jnp.inf, top + jnp.log(total))[..., 0]


def _scores(options: Options, inputs: Inputs, einsums: Einsums) -> jax.Array:
    query, key = _zero_past(inputs.query, inputs.query_length), _zero_past(inputs.key, inputs.key_length)
    heads, wide = query.shape[-2], _wide(query.dtype)
    scale: Any = options.fixed_scale if inputs.scale is None else inputs.scale.astype(wide)[..., None, None, None]
    if einsums.scores:
        # Flax scales the queries first, and a quantising hook has been calibrated to that.
        scaled = (query.astype(wide) * scale).astype(query.dtype)
        scores = einsums.scores("...qhd,...khd->...hqk", scaled, _repeat_heads(key, heads)).astype(wide)
    else:
        scores = _einsum(options, "...tkgd,...skd->...kgts", _group(query, -2, key), key)
        scores = scores.reshape(*scores.shape[:-4], heads, *scores.shape[-2:]) * scale
    if options.softcap is not None:
        scores = options.softcap * jnp.tanh(scores / options.softcap)
    return scores if inputs.bias is None else scores + inputs.bias.astype(wide)


def _restrictions(options: Options, inputs: Inputs) -> list[jax.Array]:
    """Conditions that broadcast to [*batch, N, T, S]. A query sees a key if all hold."""
    rank = inputs.query.ndim
    queries = jnp.arange(inputs.query.shape[-3], dtype=jnp.int32).reshape(*[1] * (rank - 2), -1, 1)
    keys = jnp.arange(inputs.key.shape[-3], dtype=jnp.int32).reshape(*[1] * (rank - 1), -1)
    conditions = []
    if options.behind is not None:
        conditions.append(queries - keys <= options.behind)
    if options.ahead is not None:
        conditions.append(keys - queries <= options.ahead)
    if inputs.key_start is not None:
        conditions.append(keys >= inputs.key_start[..., None, :, None])
    if inputs.key_stop is not None:
        conditions.append(keys < inputs.key_stop[..., None, :, None])
    if inputs.query_length is not None:
        conditions.append(queries < inputs.query_length[..., None, None, None])
    if inputs.key_length is not None:
        conditions.append(keys < inputs.key_length[..., None, None, None])
    if inputs.query_segments is not None and inputs.key_segments is not None:
        own = inputs.query_segments[..., None, :, None]
        conditions.append((own == inputs.key_segments[..., None, None, :]) & (own >= 0))
    if inputs.mask is not None:
        conditions.append(inputs.mask.astype(bool))
    return conditions


def _survives_dropout(query_noise: jax.Array, key_noise: jax.Array, rate: float) -> jax.Array:
    first, second = map(np.uint32, problem.DROPOUT_MIX)
    words = (query_noise[..., None] ^ key_noise[..., None, None, :]) * first
    return (words ^ words >> 16) * second >= np.uint32(problem.dropout_threshold(rate))


def _zero_past(array: jax.Array, length: jax.Array | None) -> jax.Array:
    """A weight of zero would not silence the NaN that padding may hold."""
    if length is None:
        return array
    positions = jnp.arange(array.shape[-3], dtype=jnp.int32).reshape(*[1] * length.ndim, -1, 1, 1)
    return jnp.where(positions < length[..., None, None, None], array, 0)


def _wide(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def _einsum(options: Options, formula: str, left: jax.Array, right: jax.Array) -> jax.Array:
    product = functools.partial(jnp.einsum, precision=options.precision, preferred_element_type=_wide(left.dtype))
    return product(formula, left, right)


def _group(array: jax.Array, axis: int, by: jax.Array) -> jax.Array:
    """Splits the query heads into those of each key head."""
    groups = by.shape[-2]
    return array.reshape(*array.shape[:axis], groups, array.shape[axis] // max(groups, 1), *array.shape[axis + 1 :])


def _repeat_heads(array: jax.Array, heads: int) -> jax.Array:
    return array if array.shape[-2] == heads else jnp.repeat(array, heads // array.shape[-2], axis=-2)
