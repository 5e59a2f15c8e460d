"""The layer, and its form as routed products with plain JAX between them. Every array is in the tokens' own order."""

from collections.abc import Mapping
from typing import NamedTuple, TypeGuard

import jax
import jax.numpy as jnp

from jax_hopper.ops.matmul import activations, layers
from jax_hopper.ops.matmul.activations import Unfused
from jax_hopper.ops.matmul.contraction import Contraction
from jax_hopper.ops.moe import fused, routed
from jax_hopper.ops.quantization.quantized import Parts
from jax_hopper.ops.transforms.derivatives import Arrays
from jax_hopper.spec.matmul import params, xla
from jax_hopper.spec.matmul.params import Activation
from jax_hopper.spec.precision import wide_type


class Inputs(NamedTuple):
    """Matrices, biases and their contractions are named "gate", "up" and "down". A gate with no "up" holds both."""

    x: jax.Array
    matrices: Mapping[str, Parts]
    biases: Arrays
    experts: jax.Array
    weights: jax.Array


def is_fused(
    activation: Activation | Unfused, contractions: Mapping[str, Contraction], inputs: Inputs
) -> TypeGuard[Activation]:
    """Float16 may lack the range for hidden values that are not yet weighted."""
    is_quantized = contractions["down"].float8 or any(w.block_scales is not None for w in inputs.matrices.values())
    return not (isinstance(activation, Unfused) or inputs.x.dtype == jnp.float16 or is_quantized)


def run(contractions: Mapping[str, Contraction], activation: Activation | Unfused, inputs: Inputs) -> jax.Array:
    x, matrices, biases, experts, weights = inputs
    wide, ids = wide_type(x.dtype), jnp.arange(len(matrices["down"].values), dtype=jnp.int32)
    weights = jnp.where((experts >= 0) & (experts < len(ids)), weights.astype(wide), 0)
    shared = {name: w.values.astype(x.dtype) if w.block_scales is None else w.values for name, w in matrices.items()}
    shared |= {own: biases[name].astype(x.dtype) for name, own in fused.BIASES.items() if name in biases}
    blocks = {f"{name}_{own}": getattr(w, own) for name, w in matrices.items() for own in params.RHS_BLOCKS}
    blocks = {name: entries for name, entries in blocks.items() if entries is not None}
    shared |= {**blocks, "ids": _sharded_with(matrices["down"].values, ids)}
    arrays = {"x": x, "experts": experts, "weights": weights}
    arrays |= {name: layers.shared(array, x.ndim - 1) for name, array in shared.items()}
    if is_fused(activation, contractions, inputs):
        output = fused.run(fused.Options(tuple(contractions.items()), activation, _plain), arrays)
    else:
        output = _by_products(contractions, activation, arrays)
    if "down" not in biases:
        return output
    shares = jnp.where(experts[..., None] == ids, weights[..., None], 0).sum(-2)
    return (output.astype(wide) + _chosen_rows(shares, biases["down"].astype(x.dtype))).astype(x.dtype)


def _chosen_rows(shares: jax.Array, bias: jax.Array) -> jax.Array:
    """It is a product, since the gradient of a gather is a scatter, which adds in no fixed order."""
    factors, has_vector = params.Inputs(shares, bias.astype(shares.dtype)), 1 in bias.shape[-2:]
    rows = xla.compute(jnp.matmul, factors, None, shares.dtype, jax.lax.Precision.HIGHEST, has_vector)["result"]
    return rows.astype(wide_type(rows.dtype))


def _plain(options: fused.Options, arrays: Arrays) -> jax.Array:
    return _by_products(dict(options.contractions), options.activation, arrays)


def _by_products(
    contractions: Mapping[str, Contraction], activation: Activation | Unfused, arrays: Arrays
) -> jax.Array:
    """`arrays` are as in `fused.run`. They may also hold the blocks of a matrix, as "down_zero_points" and so on."""
    x, experts, rank = arrays["x"], arrays["experts"], arrays["x"].ndim - 1
    tokens = jnp.broadcast_shapes(*(array.shape[:rank] for array in arrays.values()))

    def product(name: str, rows: jax.Array, choices: int) -> jax.Array:
        contraction, w = contractions[name], arrays[name]
        sizes = dict(zip(contraction.rhs, w.shape[rank:], strict=True))
        parts = [arrays.get(own) for own in (name, *(f"{name}_{own}" for own in params.RHS_BLOCKS))]
        w, *blocks = jax.tree.map(lambda array: jnp.expand_dims(array, rank), parts)
        operands = routed.Operands(rows, w, experts, arrays["ids"][..., None, :], *blocks)
        return routed.product(contraction, operands, (*tokens, choices, *(sizes[axis] for axis in contraction.result)))

    sums = {name: product(name, x[..., None, :], experts.shape[-1]) for name in ("gate", "up") if name in contractions}
    if "up" not in sums:
        sums["gate"], sums["up"] = jnp.unstack(sums["gate"], axis=-2)
    is_chosen = experts[..., None] == jnp.arange(arrays["ids"].shape[-1], dtype=jnp.int32)
    for name, own in fused.BIASES.items():
        if own in arrays:
            sums[name] = sums[name].astype(wide_type(x.dtype)) + _chosen_rows(is_chosen.astype(x.dtype), arrays[own])
    # Weighted before the last product, so that the gradient of `weights` needs no expert's output.
    hidden = activations.applied(activation, *sums.values()) * arrays["weights"][..., None]
    return product("down", hidden.astype(x.dtype), 1).squeeze(-2)


def _sharded_with(w: jax.Array, ids: jax.Array) -> jax.Array:
    sharding = jax.typeof(w).sharding
    return jax.reshard(ids, sharding.update(spec=jax.P(sharding.spec[0]))) if sharding.spec[0] else ids
