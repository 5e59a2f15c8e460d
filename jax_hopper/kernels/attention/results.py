"""What XLA derives from the kernels' results. It drops whatever the program does not use."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_hopper.kernels.attention import score
from jax_hopper.kernels.attention.preprocess import Statistics
from jax_hopper.spec.attention import delta_error, params
from jax_hopper.spec.attention.params import Cotangents, Inputs, Options, Outputs, Saved, Wanted


def output_types(output: jax.ShapeDtypeStruct, with_remainder: bool) -> tuple[Wanted, dict[str, Any]]:
    """What a forward kernel writes with the output's shape, and the parameter that it is not to write."""
    if with_remainder:
        return {"output": output, "remainder": output.update(dtype=params.REMAINDER_TYPE)}, {}
    return {"output": output}, {"remainder": None}


def outputs(options: Options, inputs: Inputs, saved: Saved) -> Outputs:
    residual = saved.log_sums + saved.shifts * params.unit(options, inputs)
    return Outputs(saved.output, residual.swapaxes(-1, -2), *saved[1:])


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
        if delta_error.LOGIT_GRADS in grads:
            grads[delta_error.LOGIT_GRADS] += sink_grads[..., : inputs.query.shape[-3]]
    if inputs.scale is not None:
        grads["query"] *= inputs.scale.astype(jnp.float32)[..., None, None, None]
    if not options.is_part:
        grads = delta_error.removed(grads, cotangents.residual)
    return {name: params.sum_to(grad, wanted[name]) for name, grad in grads.items() if name in wanted}


def _sink_grads(
    options: Options, inputs: Inputs, sinks: jax.Array, statistics: Statistics, batch: tuple[int, ...]
) -> jax.Array:
    """For each head and padded query."""
    offsets, shifts, deltas = (x.reshape(*batch, statistics.heads, statistics.padded_length) for x in statistics[:3])
    unit = params.unit(options, inputs)
    scores = (sinks.astype(jnp.float32) / unit)[..., None]
    return -jnp.exp2((scores - shifts) * (unit * score.LOG2E.value) - offsets) * deltas
