"""Splits a long sum among several CTAs when there are too few tiles to fill the GPU. XLA adds up the splits."""

import jax
import jax.numpy as jnp
from triton import cdiv

from jax_hopper.spec.attention.params import BackwardSpec
from jax_hopper.toolchain.target import Target

_FEWEST_STEPS = 8


def enough_tiles(target: Target) -> int:
    """So many tiles of unequal length even out, in LPT order."""
    return 3 * target.multiprocessors


def fewest(target: Target, tiles: int, terms: int) -> int:
    """The fewest equal splits of `terms` that give enough work, or as many as are worth adding up."""
    divisors = [count for count in range(1, min(terms, 64) + 1) if terms % count == 0]
    return next((count for count in divisors if count * tiles >= enough_tiles(target)), divisors[-1])


def head_splits(spec: BackwardSpec, target: Target, tiles_per_head: int) -> int:
    """Of each GQA group, over which dK and dV are summed."""
    return fewest(target, tiles_per_head * spec.wanted["key"].shape[-2], spec.group_size)


def query_splits(spec: BackwardSpec, target: Target, tiles: int, block: int) -> int:
    """Of each head's blocks of queries, for so many tiles of keys in all the `head_splits`."""
    steps = cdiv(spec.inputs.query.shape[-3], block)
    return max(1, min(enough_tiles(target) // tiles, steps // _FEWEST_STEPS))


def key_grad_types(spec: BackwardSpec, splits: int) -> dict[str, jax.ShapeDtypeStruct]:
    heads, wide = spec.wanted["key"].shape[-2] * splits, jnp.float32 if splits > 1 else None
    own = ((f"{name}_grad", spec.wanted[name]) for name in ("key", "value"))
    return {name: x.update(shape=(*x.shape[:-2], heads, x.shape[-1]), dtype=wide or x.dtype) for name, x in own}


def summed(written: dict[str, jax.Array], splits: int) -> dict[str, jax.Array]:
    """dK and dV, from those of `key_grad_types`."""
    grads = {name: written[f"{name}_grad"] for name in ("key", "value")}
    if splits == 1:
        return grads
    return {name: x.reshape(*x.shape[:-2], -1, splits, x.shape[-1]).sum(-2) for name, x in grads.items()}
