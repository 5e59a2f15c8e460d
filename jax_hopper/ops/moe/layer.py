"""The layer as routed products, with plain JAX between them. Every array is in the tokens' own order."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_hopper.ops.matmul import activations, layers
from jax_hopper.ops.matmul.contraction import Contraction
from jax_hopper.ops.moe import routed
from jax_hopper.ops.transforms.derivatives import Arrays
from jax_hopper.spec.matmul import params, xla
from jax_hopper.spec.precision import wide_type


class Inputs(NamedTuple):
    """Matrices, biases and their contractions are named "gate", "up" and "down". A gate with no "up" holds both."""

    x: jax.Array
    matrices: Arrays
    biases: Arrays
    experts: jax.Array
    weights: jax.Array


def run(contractions: Mapping[str, Contraction], activation: str | activations.Function, inputs: Inputs) -> jax.Array:
    x, matrices, biases, experts, weights = inputs
    wide, ids = wide_type(x.dtype), jnp.arange(len(matrices["down"]), dtype=jnp.int32)

    def product(name: str, rows: jax.Array, leading: tuple[int, ...]) -> jax.Array:
        contraction, w = contractions[name], matrices[name].astype(x.dtype)
        sizes = dict(zip(contraction.rhs, w.shape, strict=True))
        w, own_ids = (layers.shared(array, experts.ndim) for array in (w, _sharded_with(w, ids)))
        operands = routed.Operands(rows, w, experts, own_ids)
        return routed.product(contraction, operands, (*leading, *(sizes[axis] for axis in contraction.result)))

    def chosen_rows(name: str, shares: jax.Array) -> jax.Array:
        """Of a bias. It is a product, since the gradient of a gather is a scatter, which adds in no fixed order."""
        factors = params.Inputs(shares, biases[name].astype(x.dtype).astype(shares.dtype))
        rows = xla.compute(jnp.dot, factors, None, shares.dtype, jax.lax.Precision.HIGHEST, 1 in factors.rhs.shape)
        return rows["result"].astype(wide)

    is_chosen = experts[..., None] == ids
    weights = jnp.where(is_chosen.any(-1), weights.astype(wide), 0)
    sums = {name: product(name, x[..., None, :], experts.shape) for name in ("gate", "up") if name in matrices}
    if "up" not in sums:
        sums["gate"], sums["up"] = jnp.unstack(sums["gate"], axis=-2)
    for name in sums:
        if name in biases:
            sums[name] = sums[name].astype(wide) + chosen_rows(name, is_chosen.astype(x.dtype))
    # Weighted before the last product, so that the gradient of `weights` needs no expert's output.
    hidden = activations.applied(activation, *sums.values()) * weights[..., None]
    output = product("down", hidden.astype(x.dtype), (*x.shape[:-1], 1)).squeeze(-2)
    if "down" not in biases:
        return output
    shares = jnp.where(is_chosen, weights[..., None], 0).sum(-2)
    return (output.astype(wide) + chosen_rows("down", shares)).astype(x.dtype)


def _sharded_with(w: jax.Array, ids: jax.Array) -> jax.Array:
    sharding = jax.typeof(w).sharding
    return jax.reshard(ids, sharding.update(spec=jax.P(sharding.spec[0]))) if sharding.spec[0] else ids
