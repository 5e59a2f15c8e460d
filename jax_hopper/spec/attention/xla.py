"""Attention in plain JAX. It is the definition that the kernels follow."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_hopper.spec.attention import delta_error, dq_accum, mods, pages, params, query_blocks
from jax_hopper.spec.attention.params import (
    BackwardSpec,
    Cotangents,
    ForwardSpec,
    Inputs,
    Options,
    Saved,
    TangentSpec,
)
from jax_hopper.spec.attention.query_blocks import Arrays
from jax_hopper.spec.precision import wide_type


class Einsums(NamedTuple):
    """Flax's hooks for the two products."""

    scores: Callable[..., jax.Array] | None = None
    values: Callable[..., jax.Array] | None = None


_PLAIN = Einsums()


def forward(
    options: Options, inputs: Inputs, einsums: Einsums = _PLAIN, with_remainder: bool = False
) -> params.Outputs:
    """Only the backward pass of a part reads the remainder, and the weights of a part are not rounded."""
    inputs = params.with_mask_checked(_widened(_unpaged(options, inputs)))
    outputs = functools.partial(_outputs, einsums=einsums, with_remainder=with_remainder)
    # A hook may keep state, or take a scale from its whole operands.
    return params.Outputs(
        **(query_blocks.mapped(outputs, options, inputs) if einsums == _PLAIN else outputs(options, inputs))
    )


def _outputs(options: Options, inputs: Inputs, einsums: Einsums, with_remainder: bool) -> Arrays:
    weights, log_sums, shifts = softmax(options, inputs, einsums)
    residual = (log_sums + shifts * params.unit(options, inputs)).astype(jnp.float32).swapaxes(-1, -2)
    mean, dtype = _weighted_values(options, inputs, weights, einsums), inputs.value.dtype
    output, remainder = params.split(mean, dtype) if with_remainder else (mean.astype(dtype), None)
    max_logits = None
    if options.with_max_logits:
        scores = jax.lax.stop_gradient(_scores(options, inputs, einsums)[0])
        max_logits = jnp.where(jnp.isnan(log_sums), jnp.nan, scores.max(-1, initial=-jnp.inf)) * params.unit(
            options, inputs
        )
    rank = len(batch := inputs.batch)
    outputs = params.Outputs(output, residual, log_sums, shifts, remainder, max_logits).given()
    return {
        name: x if x.shape[:rank] == batch else jnp.broadcast_to(x, batch + x.shape[rank:])
        for name, x in outputs.items()
    }


def _unpaged(options: Options, inputs: Inputs) -> Inputs:
    if options.page_size is None:
        return inputs
    pooled = {"key": inputs.key, "value": inputs.value, **params.token_scales(inputs)}
    return inputs.updated(pages.by_sequence(options, inputs, pooled))._replace(page_table=None)


def _widened(inputs: Inputs) -> Inputs:
    """A scale for a whole head is left to the scores or the output, which spares a rounding."""
    inputs = inputs.dequantized(["query", *(name.removesuffix("_scale") for name in params.token_scales(inputs))])
    return inputs._replace(key=inputs.key.astype(inputs.dtype), value=inputs.value.astype(inputs.dtype))


def run_forward(spec: ForwardSpec) -> dict[str, jax.Array]:
    return forward(spec.options, spec.inputs, with_remainder=spec.with_remainder).given()


def tangent(spec: TangentSpec) -> dict[str, jax.Array]:
    def results(primals: Arrays) -> tuple[jax.Array, ...]:
        return forward(spec.options, spec.inputs.updated(primals))[:2]

    # Under `vmap`, an input and its tangent may each be shared or not.
    pairs = {name: jnp.broadcast_arrays(*spec.with_tangent(name)) for name in spec.tangents}
    primals, tangents = ({name: pair[at] for name, pair in pairs.items()} for at in (0, 1))
    return dict(zip(params.TANGENT_RESULTS, jax.jvp(results, [primals], [tangents])[1], strict=True))


def backward(spec: BackwardSpec) -> dict[str, jax.Array]:
    if spec.accumulates:
        return dq_accum.added_by_xla(spec, backward)
    options, inputs, saved, cotangents, _, wanted = spec

    def results(primals: dict[str, jax.Array]) -> Cotangents:
        if options.is_part:
            return _share_of(saved, options, inputs.updated(primals))
        output, residual, *_ = forward(options, inputs.updated(primals))
        return Cotangents(output, None if cotangents.residual_grad is None else residual)

    if options.is_part:
        # Adding to the sum of weights raises the residual, and shrinks the output.
        output, output_grad = saved.mean(), cotangents.output_grad.astype(saved.log_sums.dtype)
        row_sum_grad = -(output * jnp.where(output == 0, 0, output_grad)).sum(-1)
        if cotangents.residual_grad is not None:
            row_sum_grad += cotangents.residual_grad
        cotangents = Cotangents(output_grad, row_sum_grad)
    given = inputs.given()
    types = {name: like for name, like in wanted.items() if name in given}
    primals = {name: jnp.broadcast_to(given[name], x.shape).astype(x.dtype) for name, x in types.items()}
    like, pullback = jax.vjp(results, primals)
    cotangents = jax.tree.map(lambda x, y: jnp.broadcast_to(x, y.shape), cotangents, like)
    grads: dict[str, jax.Array] = pullback(cotangents)[0]
    if delta_error.LOGIT_GRADS in wanted:
        grads |= _delta_error_sums(spec._replace(inputs=inputs.updated(primals), cotangents=cotangents))
    return grads


def _delta_error_sums(spec: BackwardSpec) -> dict[str, jax.Array]:
    options, inputs, saved, cotangents, _, wanted = spec

    def row_sum(**changed: jax.Array) -> Any:
        return _share_of(saved, options, inputs.updated(changed))[1]

    # Raising a query's `log_sums` lowers each of its logits alike.
    log_sums = jnp.broadcast_to(saved.log_sums, inputs.batch + saved.log_sums.shape[-2:])
    _, pullback = jax.vjp(lambda x: _share_of(saved._replace(log_sums=x), options, inputs), log_sums)
    sums = {delta_error.LOGIT_GRADS: -pullback(cotangents)[0]}
    if delta_error.SCALE_SLOPES in wanted:
        scale = inputs.given()["scale"]
        sums[delta_error.SCALE_SLOPES] = jax.jvp(lambda x: row_sum(scale=x), [scale], [jnp.ones_like(scale)])[1].mT
    if delta_error.QUERY_SLOPES in wanted:
        sums[delta_error.QUERY_SLOPES] = jax.grad(lambda x: row_sum(query=x).sum())(inputs.query)
    return {name: x.astype(wanted[name].dtype) for name, x in sums.items()}


def _share_of(saved: Saved, options: Options, inputs: Inputs) -> Cotangents:
    """What these keys add to the output and to the sum of weights, if the softmax's denominator is held fixed."""
    log_sums = jnp.where(saved.log_sums == -jnp.inf, 0, saved.log_sums)
    return Cotangents(**query_blocks.mapped(_shares, options, inputs, shifts=saved.shifts, log_sums=log_sums))


def _shares(options: Options, inputs: Inputs, shifts: jax.Array, log_sums: jax.Array) -> Arrays:
    scores, sinks = _scores(options, inputs, _PLAIN)
    weights, sink_weights = (
        jnp.exp((x - shifts[..., None]) * params.unit(options, inputs) - log_sums[..., None])
        for x in (scores, -jnp.inf if sinks is None else sinks)
    )
    row_sum = weights.sum(-1) + sink_weights[..., 0]
    return Cotangents(_weighted_values(options, inputs, weights, _PLAIN), row_sum.swapaxes(-1, -2))._asdict()


def softmax(options: Options, inputs: Inputs, einsums: Einsums = _PLAIN) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The weights, [*batch, N, T, S], then `log_sums` and `shifts`. No step makes a NaN, even to discard it."""
    (scores, sinks), unit = _scores(options, inputs, einsums), params.unit(options, inputs)
    row_max = scores.max(-1, keepdims=True, initial=-jnp.inf)
    if sinks is not None:
        row_max = jnp.maximum(row_max, sinks)
    empty = row_max == -jnp.inf
    row_max = jax.lax.stop_gradient(jnp.where(empty, 0, row_max))

    def normalised(shift: jax.Array) -> tuple[jax.Array, jax.Array]:
        weights, sink = jnp.exp((scores - shift) * unit), 0 if sinks is None else jnp.exp((sinks - shift) * unit)
        row_sum = jnp.where(empty, 1, weights.sum(-1, keepdims=True) + sink)
        return weights / row_sum, row_sum

    is_narrow = params.has_remainder(inputs)
    shift = row_max if is_narrow else delta_error.tracking_mean(row_max, scores, normalised(row_max)[0])
    weights, row_sum = normalised(shift)
    return weights, jnp.where(empty, -jnp.inf, jnp.log(row_sum) + (shift - row_max) * unit)[..., 0], row_max[..., 0]


def _scores(options: Options, inputs: Inputs, einsums: Einsums) -> tuple[jax.Array, jax.Array | None]:
    """Of the keys, with -inf where they are hidden, and of the sinks."""
    live_queries, live_keys = _live(options, inputs)
    query, key = jnp.where(live_queries, inputs.query, 0), jnp.where(live_keys, inputs.key, 0)
    heads, wide, unit = query.shape[-2], wide_type(query.dtype), params.unit(options, inputs)
    if options.is_part:
        # The query's gradient must not be rounded yet, and both directions must make the very same scores.
        query, key = query.astype(wide), key.astype(wide)
    scale: Any = options.fixed_scale if inputs.scale is None else inputs.scale.astype(wide)[..., None, None, None]
    if einsums.scores:
        # Flax scales the queries first, and a quantising hook has been calibrated to that.
        scaled, scale = (query.astype(wide) * scale).astype(query.dtype), 1.0
        scores = einsums.scores("...qhd,...khd->...hqk", scaled, _repeat_heads(key, heads)).astype(wide)
    else:
        scores = _einsum(options, "...tkgd,...skd->...kgts", _group(query, -2, key), key)
        scores = scores.reshape(*scores.shape[:-4], heads, *scores.shape[-2:])
    if inputs.key_scale is not None:
        scores *= _repeat_heads(inputs.key_scale.mT.astype(wide), heads)[..., None]
    if options.softcap is None:
        scores *= scale / unit
    else:
        scores = jnp.tanh(scores * (scale / options.softcap)) * (options.softcap / unit)
    if inputs.bias is not None:
        scores += inputs.bias.astype(wide)
    conditions = _restrictions(options, inputs)
    if options.score_mod is not None:
        scores = mods.scores(
            options.score_mod, inputs, scores, functools.reduce(jnp.logical_and, conditions, jnp.array(True))
        )
    for visible in conditions:
        scores = jnp.where(visible, scores, -jnp.inf)
    return scores, None if inputs.sinks is None else inputs.sinks.astype(wide)[..., None, None] / unit


def _weighted_values(options: Options, inputs: Inputs, weights: jax.Array, einsums: Einsums) -> jax.Array:
    if inputs.query_noise is not None and inputs.key_noise is not None:
        kept = _survives_dropout(inputs.query_noise, inputs.key_noise, options.dropout_rate)
        weights = jnp.where(kept, weights * params.dropout_gain(options.dropout_rate), 0)
    live_queries, live_keys = _live(options, inputs)
    value = jnp.where(live_keys, inputs.value, 0)
    # The gradient of a part cannot cancel the rounding of its weights against that of the others.
    weights, value = (x.astype(weights.dtype if options.is_part else value.dtype) for x in (weights, value))
    heads = inputs.query.shape[-2]
    if einsums.values:
        output = einsums.values("...hqk,...khd->...qhd", weights, _repeat_heads(value, heads))
    else:
        output = _einsum(options, "...kgts,...skd->...tkgd", _group(weights, -3, value), value)
        output = output.reshape(*output.shape[:-3], heads, value.shape[-1])
    if inputs.value_scale is not None:
        output *= jnp.where(live_queries, _repeat_heads(inputs.value_scale[..., None].astype(output.dtype), heads), 1)
    return jnp.where(live_queries, output, jax.lax.stop_gradient(output))


def _restrictions(options: Options, inputs: Inputs) -> list[jax.Array]:
    """Conditions that broadcast to [*batch, N, T, S]. A query sees a key if all hold."""
    rank = inputs.query.ndim
    queries = jnp.arange(inputs.query.shape[-3], dtype=jnp.int32).reshape(*[1] * (rank - 2), -1, 1)
    keys = jnp.arange(inputs.key.shape[-3], dtype=jnp.int32).reshape(*[1] * (rank - 1), -1)
    conditions = []
    if options.window_left is not None:
        conditions.append(queries - keys <= options.window_left)
    if options.window_right is not None:
        conditions.append(keys - queries <= options.window_right)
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
    if options.mask_mod is not None:
        conditions.append(mods.mask(options.mask_mod, inputs))
    return conditions


def _survives_dropout(query_noise: jax.Array, key_noise: jax.Array, rate: float) -> jax.Array:
    return query_noise[..., None] * key_noise[..., None, None, :] >= np.uint32(params.dropout_threshold(rate))


def _live(options: Options, inputs: Inputs) -> tuple[ArrayLike, ArrayLike]:
    """The queries that see a key, and the keys that a query sees, to broadcast against their arrays.

    The others are padding, and a weight of zero would not silence the NaN that it may hold.
    """
    if not (conditions := _restrictions(options, inputs)):
        return True, True
    visible = functools.reduce(jnp.logical_and, conditions)
    return visible.any((-3, -1))[..., None, None], visible.any((-3, -2))[..., None, None]


def _einsum(options: Options, formula: str, left: jax.Array, right: jax.Array) -> jax.Array:
    # On a GPU the lower levels mean TF32, which loses what tells keys apart if they have much in common.
    is_raised = left.dtype == jnp.float32 and isinstance(options.precision, jax.lax.Precision)
    precision = "highest" if is_raised else options.precision
    return jnp.einsum(formula, left, right, precision=precision, preferred_element_type=wide_type(left.dtype))


def _group(array: jax.Array, axis: int, by: jax.Array) -> jax.Array:
    """Splits the query heads into those of each key head."""
    groups = by.shape[-2]
    return array.reshape(*array.shape[:axis], groups, array.shape[axis] // max(groups, 1), *array.shape[axis + 1 :])


def _repeat_heads(array: jax.Array, heads: int) -> jax.Array:
    return array if array.shape[-2] == heads else jnp.repeat(array, heads // array.shape[-2], axis=-2)
