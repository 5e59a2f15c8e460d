"""What XLA derives from the kernels' results. It drops whatever the program does not use."""

import jax
import jax.numpy as jnp

from jax_hopper.kernels.attention import problem, scoring
from jax_hopper.kernels.attention.problem import Inputs, Options, Outputs, Saved, Wanted
from jax_hopper.kernels.attention.statistics import Statistics


def outputs(options: Options, inputs: Inputs, saved: Saved) -> Outputs:
    residual = saved.log_sums + saved.shifts * problem.unit(options, inputs)
    return Outputs(saved.output, residual.swapaxes(-1, -2), saved.log_sums, saved.shifts)


def query_grad_type(inputs: Inputs, wanted: Wanted) -> jax.ShapeDtypeStruct:
    """With a traced scale, kernels give the gradient of the scaled query, from which both gradients follow."""
    return wanted["query"] if inputs.scale is None else jax.ShapeDtypeStruct(wanted["query"].shape, jnp.float32)


def gradients(
    options: Options, inputs: Inputs, statistics: Statistics, wanted: Wanted, computed: dict[str, jax.Array]
) -> dict[str, jax.Array]:
    grads = dict(computed)
    if inputs.scale is not None:
        scaled = computed["query"]
        grads["query"] = scaled * inputs.scale.astype(jnp.float32)[..., None, None, None]
        grads["scale"] = jnp.where(scaled == 0, 0, scaled * inputs.query.astype(jnp.float32)).sum((-3, -2, -1))
    if inputs.sinks is not None:
        shape = (*wanted["query"].shape[:-3], statistics.heads, statistics.padded_length)
        offsets, shifts, deltas = (x.reshape(shape) for x in statistics[:3])
        unit = problem.unit(options, inputs)
        sinks = (inputs.sinks.astype(jnp.float32) / unit)[..., None]
        grads["sinks"] = -(jnp.exp2((sinks - shifts) * (unit * scoring.LOG2E.value) - offsets) * deltas).sum(-1)
    return {name: problem.sum_to(grad, wanted[name]) for name, grad in grads.items()}
