"""What XLA derives from the kernels' results. It drops whatever the program does not use."""

import jax
import jax.numpy as jnp

from jax_hopper.kernels.attention import score
from jax_hopper.kernels.attention.preprocess import Statistics
from jax_hopper.spec.attention import delta_error, params
from jax_hopper.spec.attention.params import BackwardSpec, ForwardSpec
from jax_hopper.spec.broadcasting import sum_to


def with_residual(spec: ForwardSpec, written: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """Any largest scores are still in the kernels' unit."""
    unit = params.unit(spec.options, spec.inputs)
    residual = written["log_sums"] + written["shifts"] * unit
    largest = {name: written[name] * unit for name in written.keys() & {"max_logits"}}
    return written | largest | {"residual": residual.swapaxes(-1, -2)}


def gradients(spec: BackwardSpec, statistics: Statistics, computed: dict[str, jax.Array]) -> dict[str, jax.Array]:
    inputs, grads = spec.inputs, dict(computed)
    if inputs.sinks is not None:
        sink_grads = _sink_grads(spec, inputs.sinks, statistics)
        grads["sinks"] = sink_grads.sum(-1)
        if delta_error.LOGIT_GRADS in grads:
            grads[delta_error.LOGIT_GRADS] += sink_grads[..., : inputs.query.shape[-3]]
    if not spec.options.is_part:
        grads = delta_error.removed(grads, spec.cotangents.residual_grad)
    return {name: sum_to(grad, spec.wanted[name]) for name, grad in grads.items() if name in spec.wanted}


def with_exact_deltas(
    spec: BackwardSpec, statistics: Statistics, logit_grads: jax.Array
) -> tuple[Statistics, jax.Array]:
    """From each query's sum over its keys, whose excess is the error in its `delta`. It also gives that error."""
    length = logit_grads.shape[-1]
    if spec.inputs.sinks is not None:
        logit_grads += _sink_grads(spec, spec.inputs.sinks, statistics)[..., :length]
    excess = delta_error.excess_of(logit_grads, spec.cotangents.residual_grad)
    padded = jnp.pad(excess.reshape(-1, length), [(0, 0), (0, statistics.padded_length - length)]).ravel()
    padded = jnp.where(statistics.offsets == jnp.inf, 0, padded)
    errors = padded.reshape(*excess.shape[:-1], -1)[..., :length]
    return statistics._replace(deltas=statistics.deltas + padded), errors


def _sink_grads(spec: BackwardSpec, sinks: jax.Array, statistics: Statistics) -> jax.Array:
    """For each head and padded query."""
    offsets, shifts, deltas = (x.reshape(*spec.batch, statistics.heads, -1) for x in statistics[:3])
    unit = params.unit(spec.options, spec.inputs)
    scores = (sinks.astype(jnp.float32) / unit)[..., None]
    return -jnp.exp2((scores - shifts) * (unit * score.LOG2E.value) - offsets) * deltas
