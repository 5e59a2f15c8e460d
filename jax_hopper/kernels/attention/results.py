"""What XLA derives from the kernels' results. It drops whatever the program does not use."""

import jax
import jax.numpy as jnp

from jax_hopper.kernels.attention import problem, scale_grad, scoring
from jax_hopper.kernels.attention.problem import Cotangents, Inputs, Options, Outputs, Saved, Wanted
from jax_hopper.kernels.attention.statistics import Statistics

SCALE_SUMS = ("terms", "logit_grads", "weighted_slopes")


def outputs(options: Options, inputs: Inputs, saved: Saved) -> Outputs:
    residual = saved.log_sums + saved.shifts * problem.unit(options, inputs)
    return Outputs(saved.output, residual.swapaxes(-1, -2), saved.log_sums, saved.shifts)


def query_grad_type(inputs: Inputs, wanted: Wanted) -> jax.ShapeDtypeStruct:
    """With a traced scale, kernels give the gradient of the scaled query, which XLA scales and then rounds."""
    return wanted["query"] if inputs.scale is None else jax.ShapeDtypeStruct(wanted["query"].shape, jnp.float32)


def gradients(
    options: Options,
    inputs: Inputs,
    cotangents: Cotangents,
    statistics: Statistics,
    wanted: Wanted,
    computed: dict[str, jax.Array],
) -> dict[str, jax.Array]:
    grads = dict(computed)
    if inputs.sinks is not None:
        sink_grads = _sink_grads(options, inputs, inputs.sinks, statistics, wanted["query"].shape[:-3])
        grads["sinks"] = sink_grads.sum(-1)
    if inputs.scale is not None:
        grads["query"] *= inputs.scale.astype(jnp.float32)[..., None, None, None]
        terms, logit_grads, weighted_slopes = map(grads.pop, SCALE_SUMS)
        if inputs.sinks is not None:
            logit_grads += sink_grads[..., : logit_grads.shape[-1]]
        grads["scale"], sums = terms.sum((-2, -1)), scale_grad.row_sums(logit_grads, weighted_slopes)
        if options.is_part:
            grads[scale_grad.ROW_SUMS] = sums
        else:
            grads["scale"] -= scale_grad.surplus(sums, cotangents.residual)
    return {name: problem.sum_to(grad, wanted[name]) for name, grad in grads.items()}


def _sink_grads(
    options: Options, inputs: Inputs, sinks: jax.Array, statistics: Statistics, batch: tuple[int, ...]
) -> jax.Array:
    """For each head and padded query."""
    offsets, shifts, deltas = (x.reshape(*batch, statistics.heads, statistics.padded_length) for x in statistics[:3])
    unit = problem.unit(options, inputs)
    scores = (sinks.astype(jnp.float32) / unit)[..., None]
    return -jnp.exp2((scores - shifts) * (unit * scoring.LOG2E.value) - offsets) * deltas
