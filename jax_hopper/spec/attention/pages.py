"""A paged cache, in plain JAX. Keys and values are [*ones, pages * page_size, heads, size], shared by the batch."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from jax_hopper.spec.attention import mods
from jax_hopper.spec.attention.params import Inputs, Options, lengths


def _entries(options: Options, inputs: Inputs) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The page table, which of its entries a query sees, and which name a page of the pool."""
    table, size = inputs.page_table, options.page_size
    assert table is not None and inputs.key_length is not None and size is not None
    firsts = jax.lax.broadcasted_iota(jnp.int32, (*[1] * (table.ndim - 1), table.shape[-1]), table.ndim - 1) * size
    is_seen = firsts < inputs.key_length[..., None]
    if inputs.key_start is not None:
        is_seen &= firsts + size > inputs.key_start.min(-1, keepdims=True, initial=jnp.iinfo(jnp.int32).max)
    return table, is_seen, (table >= 0) & (table < inputs.key.shape[-3] // size)


def live_table(options: Options, inputs: Inputs) -> jax.Array:
    """The page table, with -1 for each page that does not exist or that no query of its sequence sees."""
    table, is_seen, exists = _entries(options, inputs)
    return jnp.where(is_seen & exists, table, -1)


def lacks_a_page(options: Options, inputs: Inputs) -> jax.Array:
    """Whether each sequence sees a token that has none."""
    table, is_seen, exists = _entries(options, inputs)
    if options.mask_mod is not None:
        shown = mods.mask(options.mask_mod, inputs).any((-3, -2))
        slots = jnp.broadcast_to(shown, (len(shown), lengths(options, inputs)[1]))
        is_seen &= slots.reshape(len(shown), table.shape[-1], options.page_size).any(-1)
    return (inputs.given()["key_length"] > lengths(options, inputs)[1]) | (is_seen & ~exists).any(-1)


def by_sequence(options: Options, inputs: Inputs, arrays: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
    """Each sequence's own rows of arrays that have one for each slot. Those with no live page are zeros."""
    if options.page_size is None:
        return dict(arrays)
    table, size = live_table(options, inputs)[..., None], options.page_size
    slots = jnp.where(
        table < 0, -1, table * size + jax.lax.broadcasted_iota(jnp.int32, (*table.shape[:-1], size), table.ndim - 1)
    )
    slots = jax.lax.collapse(slots, -2)

    def gather(array: jax.Array) -> jax.Array:
        rows = jnp.expand_dims(slots, range(slots.ndim, array.ndim))
        taken = jnp.take_along_axis(array, rows, slots.ndim - 1, mode="clip")
        return jnp.where(rows < 0, jnp.zeros((), array.dtype), taken)

    return {name: gather(x) for name, x in arrays.items()}
