"""The layer, and its form as routed products with plain JAX between them. Every array is in the tokens' own order."""

from collections.abc import Mapping
from typing import NamedTuple, TypeGuard

import jax
import jax.numpy as jnp

from jax_hopper.ops.matmul import activations, layers
from jax_hopper.ops.matmul.activations import Unfused
from jax_hopper.ops.matmul.contraction import GROUPS, Contraction
from jax_hopper.ops.moe import fused, routed
from jax_hopper.ops.moe.arguments import FEATURES, HIDDEN
from jax_hopper.ops.moe.routing import NARROWEST
from jax_hopper.ops.quantization.quantized import Parts
from jax_hopper.ops.transforms.derivatives import Arrays
from jax_hopper.spec.matmul import params
from jax_hopper.spec.matmul.params import Activation
from jax_hopper.spec.precision import wide_type
from jax_hopper.spec.request import Request

_TERMS = "terms"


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
    weights = jnp.where(_is_chosen(experts, ids), weights.astype(wide), 0)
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
    bias = layers.shared(biases["down"].astype(x.dtype), x.ndim - 1)
    added = _chosen_biases(contractions["down"].request, arrays, bias, FEATURES, weights, (*x.shape[:-1], 1))
    return (output.astype(wide) + added.squeeze(-2).astype(wide)).astype(x.dtype)


def _is_chosen(experts: jax.Array, ids: jax.Array) -> jax.Array:
    return (experts >= 0) & (experts < ids.shape[-1])


def _chosen_biases(
    request: Request, arrays: Arrays, bias: jax.Array, columns: str, factors: jax.Array, shape: tuple[int, ...]
) -> jax.Array:
    """Each choice's row of the bias, times its factor, and summed to that shape of tokens and choices.

    It is a routed product. The gradient of a gather would add in no fixed order, and a dense product would spread a NaN
    to every expert.
    """
    rank = factors.ndim - 1
    contraction = Contraction((_TERMS,), (GROUPS, _TERMS, columns), (columns,), jax.lax.Precision.HIGHEST, request)
    rows = jnp.pad(factors.astype(bias.dtype)[..., None], [(0, 0)] * (rank + 1) + [(0, NARROWEST - 1)])
    matrices = jnp.pad(bias[..., None, :, None, :], [(0, 0)] * (rank + 2) + [(0, NARROWEST - 1), (0, 0)])
    operands = routed.Operands(rows, matrices, arrays["experts"], arrays["ids"][..., None, :])
    return routed.product(contraction, operands, (*shape, bias.shape[-1]))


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
    is_chosen, request = _is_chosen(experts, arrays["ids"]), contractions["down"].request
    for name, own in fused.BIASES.items():
        if own in arrays:
            added = _chosen_biases(request, arrays, arrays[own], HIDDEN, is_chosen, (*tokens, experts.shape[-1]))
            sums[name] = sums[name].astype(wide_type(x.dtype)) + added.astype(wide_type(x.dtype))
    # A choice that is dropped has sums of zero, where an activation may have no derivative.
    sums = {name: jnp.where(is_chosen[..., None], own, 1) for name, own in sums.items()}
    # Weighted before the last product, so that the gradient of `weights` needs no expert's output.
    hidden = activations.applied(activation, *sums.values()) * arrays["weights"][..., None]
    return product("down", hidden.astype(x.dtype), 1).squeeze(-2)


def _sharded_with(w: jax.Array, ids: jax.Array) -> jax.Array:
    sharding = jax.typeof(w).sharding
    return jax.reshard(ids, sharding.update(spec=jax.P(sharding.spec[0]))) if sharding.spec[0] else ids
