"""Splits a long sum among several CTAs when there are too few tiles to fill the GPU. XLA adds up the splits."""

import jax
import jax.numpy as jnp

from jax_hopper.spec.attention.params import Wanted
from jax_hopper.toolchain.target import Target


def enough_tiles(target: Target) -> int:
    """So many tiles of unequal length even out, if the longest go first."""
    return 3 * target.multiprocessors


def splits(target: Target, tiles: int, terms: int) -> int:
    """The fewest equal splits of `terms` that give enough work, or as many as are worth adding up."""
    divisors = [count for count in range(1, min(terms, 64) + 1) if terms % count == 0]
    return next((count for count in divisors if count * tiles >= enough_tiles(target)), divisors[-1])


class KeyValueSplits:
    """The gradients of key and value, which sum over each key head's query heads."""

    def __init__(
        self, target: Target, query_heads: int, tiles_per_head: int, wanted: Wanted, fewest_splits: int = 1
    ) -> None:
        self._wanted = {name: wanted[name] for name in ("key", "value")}
        key_heads = wanted["key"].shape[-2]
        self._splits = max(fewest_splits, splits(target, tiles_per_head * key_heads, query_heads // key_heads))
        self.heads = key_heads * self._splits

    def types(self) -> dict[str, jax.ShapeDtypeStruct]:
        return {
            f"{name}_grad": jax.ShapeDtypeStruct(
                (*x.shape[:-2], self.heads, x.shape[-1]), x.dtype if self._splits == 1 else jnp.float32
            )
            for name, x in self._wanted.items()
        }

    def summed(self, grads: dict[str, jax.Array]) -> dict[str, jax.Array]:
        if self._splits == 1:
            return {name: grads[f"{name}_grad"] for name in self._wanted}
        return {
            name: grads[f"{name}_grad"].reshape(*x.shape[:-1], self._splits, -1).sum(-2)
            for name, x in self._wanted.items()
        }
