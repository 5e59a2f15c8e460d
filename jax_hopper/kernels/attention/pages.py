"""A paged cache, in plain JAX. Keys and values are [*ones, pages * page_size, heads, size], shared by the batch."""

import jax
import jax.numpy as jnp

from jax_hopper.kernels.attention.problem import Inputs, Options


def live_table(options: Options, inputs: Inputs) -> jax.Array:
    """The page table, with -1 for each page that does not exist or that no query of its sequence sees."""
    table, size = inputs.page_table, options.page_size
    assert table is not None and inputs.key_length is not None and size is not None
    firsts = jnp.arange(table.shape[-1], dtype=jnp.int32) * size
    is_live = (table >= 0) & (table < inputs.key.shape[-3] // size) & (firsts < inputs.key_length[..., None])
    if inputs.key_start is not None:
        is_live &= firsts + size > inputs.key_start.min(-1, keepdims=True, initial=jnp.iinfo(jnp.int32).max)
    return jnp.where(is_live, table, -1)


def gather(array: jax.Array, table: jax.Array, page_size: int, positions: jax.Array) -> jax.Array:
    """The rows at `positions`, [*batch, count], of each sequence. Those with no live page are zeros."""
    pages = jnp.take_along_axis(table, positions // page_size, -1, mode="fill", fill_value=-1)[..., None, None]
    rows = pages * page_size + (positions % page_size)[..., None, None]
    return jnp.where(pages < 0, jnp.zeros((), array.dtype), jnp.take_along_axis(array, rows, -3, mode="clip"))
