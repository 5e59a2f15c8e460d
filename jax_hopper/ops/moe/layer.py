"""The layer, and its form as routed products with plain JAX between them. Every array is in the tokens' own order."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_hopper.ops.matmul import activations, layers
from jax_hopper.ops.matmul.contraction import Contraction
from jax_hopper.ops.moe import fused, routed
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

    def chosen_rows(name: str, shares: jax.Array) -> jax.Array:
        """Of a bias. It is a product, since the gradient of a gather is a scatter, which adds in no fixed order."""
        factors = params.Inputs(shares, biases[name].astype(x.dtype).astype(shares.dtype))
        rows = xla.compute(jnp.dot, factors, None, shares.dtype, jax.lax.Precision.HIGHEST, 1 in factors.rhs.shape)
        return rows["result"].astype(wide)

    is_chosen = experts[..., None] == ids
    weights = jnp.where((experts >= 0) & (experts < len(ids)), weights.astype(wide), 0)
    shared = {**{name: w.astype(x.dtype) for name, w in matrices.items()}, "ids": _sharded_with(matrices["down"], ids)}
    arrays = {"x": x, "experts": experts, "weights": weights}
    arrays |= {name: layers.shared(array, x.ndim - 1) for name, array in shared.items()}
    added = {name: chosen_rows(name, is_chosen.astype(x.dtype)) for name in ("gate", "up") if name in biases}
    # Float16 may lack the range for hidden values that are not yet weighted.
    if isinstance(activation, str) and not added and x.dtype != jnp.float16:
        output = fused.run(fused.Options(tuple(contractions.items()), activation, _without_biases), arrays)
    else:
        output = _by_products(contractions, activation, arrays, added)
    if "down" not in biases:
        return output
    shares = jnp.where(is_chosen, weights[..., None], 0).sum(-2)
    return (output.astype(wide) + chosen_rows("down", shares)).astype(x.dtype)


def _without_biases(options: fused.Options, arrays: Arrays) -> jax.Array:
    return _by_products(dict(options.contractions), options.activation, arrays, {})


def _by_products(
    contractions: Mapping[str, Contraction], activation: str | activations.Function, arrays: Arrays, biases: Arrays
) -> jax.Array:
    """`arrays` are as in `fused.run`, and the biases have a row for each choice."""
    x, experts, rank = arrays["x"], arrays["experts"], arrays["x"].ndim - 1
    tokens = jnp.broadcast_shapes(*(array.shape[:rank] for array in arrays.values()))

    def product(name: str, rows: jax.Array, choices: int) -> jax.Array:
        contraction, w = contractions[name], arrays[name]
        sizes = dict(zip(contraction.rhs, w.shape[rank:], strict=True))
        w = w.reshape(*w.shape[:rank], 1, *sizes.values())
        operands = routed.Operands(rows, w, experts, arrays["ids"][..., None, :])
        return routed.product(contraction, operands, (*tokens, choices, *(sizes[axis] for axis in contraction.result)))

    sums = {name: product(name, x[..., None, :], experts.shape[-1]) for name in ("gate", "up") if name in contractions}
    if "up" not in sums:
        sums["gate"], sums["up"] = jnp.unstack(sums["gate"], axis=-2)
    sums |= {name: sums[name].astype(bias.dtype) + bias for name, bias in biases.items()}
    # Weighted before the last product, so that the gradient of `weights` needs no expert's output.
    hidden = activations.applied(activation, *sums.values()) * arrays["weights"][..., None]
    return product("down", hidden.astype(x.dtype), 1).squeeze(-2)


def _sharded_with(w: jax.Array, ids: jax.Array) -> jax.Array:
    sharding = jax.typeof(w).sharding
    return jax.reshard(ids, sharding.update(spec=jax.P(sharding.spec[0]))) if sharding.spec[0] else ids
