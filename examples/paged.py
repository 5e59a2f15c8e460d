"""Generates from the GPT with a paged cache: the prompt in one call, then token by token, in one jitted program."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

import jax_hopper
from examples import gpt

PAGE_SIZE = 16
type Pools = list[tuple[jax.Array, jax.Array]]  # The pages of each layer's keys and values.


def extend(
    config: gpt.Config, params: Any, pools: Pools, table: jax.Array, tokens: jax.Array, first: Any
) -> tuple[jax.Array, Pools]:
    """Appends `tokens`, [B, T], at position `first`. Returns the last one's logits, and the new pools."""
    lengths, filled = jnp.full(len(tokens), first + tokens.shape[1]), []

    def attend(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        """The layers call it in order."""
        own = zip(pools[len(filled)], (key, value), strict=True)
        filled.append(tuple(jax_hopper.append_pages(pool, new, table, lengths) for pool, new in own))
        return jax_hopper.paged_attention(query, *filled[-1], table, lengths)

    model = gpt.GPT(dataclasses.replace(config, attention_fn=attend, passes_mask=False))
    return model.apply({"params": params}, tokens, first)[:, -1], filled


@functools.partial(jax.jit, static_argnames=("config", "count", "temperature"))
def generate(
    config: gpt.Config, params: Any, prompts: jax.Array, count: int, temperature: float, rng: jax.Array
) -> jax.Array:
    """`count` more tokens for each of `prompts`, [B, T]. A temperature of 0 is greedy."""
    batch, length = prompts.shape
    pages = batch * -(-(length + count) // PAGE_SIZE)
    # As in a server, a sequence's pages lie apart, and unused slots hold anything.
    table = jnp.arange(pages)[::-1].reshape(-1, batch).T
    pool = jnp.full((pages, PAGE_SIZE, config.heads, config.width // config.heads), jnp.nan, config.dtype)

    def step(state: tuple[jax.Array, Pools], position: jax.Array) -> tuple[tuple[jax.Array, Pools], jax.Array]:
        logits, pools = state
        drawn = jnp.argmax(
            logits + temperature * jax.random.gumbel(jax.random.fold_in(rng, position), logits.shape), -1
        )
        return extend(config, params, pools, table, drawn[:, None], position), drawn

    start = extend(config, params, [(pool, pool)] * config.layers, table, prompts, 0)
    return jax.lax.scan(step, start, length + jnp.arange(count))[1].T
