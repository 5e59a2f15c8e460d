"""A GPT-2 style model in Flax, whose attention and products are parameters, and a loop that samples from it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

import jax_hopper


@dataclasses.dataclass(frozen=True)
class Config:
    vocabulary: int
    context: int
    width: int
    heads: int
    layers: int
    attention_fn: Callable[..., jax.Array]
    dtype: Any = jnp.float32
    # Whether attention needs a causal mask from the model. Not if `attention_fn` has `is_causal` bound.
    passes_mask: bool = True
    dot_general: Callable[..., jax.Array] = jax.lax.dot_general
    # With a policy, the layers are one `scan` of a checkpointed block, and their parameters are stacked.
    checkpoint_policy: Callable[..., bool] | None = None
    experts: int = 0  # If there are any, they replace each MLP, and a token goes to two of them.
    implementation: str | None = None  # Of the experts and the loss.


class Experts(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        config, init = self.config, nn.initializers.lecun_normal(batch_axis=0)
        logits, experts = jax.lax.top_k(nn.Dense(config.experts, use_bias=False, name="router")(x), 2)
        w_gate, w_up = (
            self.param(name, init, (config.experts, config.width, 2 * config.width)) for name in ("gate", "up")
        )
        w_down = self.param("down", init, (config.experts, 2 * config.width, config.width))
        return jax_hopper.moe(
            x, w_gate, w_up, w_down, experts, nn.softmax(logits), implementation=config.implementation
        )


class Block(nn.Module):
    config: Config
    decode: bool

    @nn.compact
    def __call__(self, x: jax.Array, mask: jax.Array | None) -> jax.Array:
        config = self.config
        norm = functools.partial(nn.LayerNorm, epsilon=1e-5, dtype=config.dtype)
        dense = functools.partial(nn.Dense, dtype=config.dtype, dot_general=config.dot_general)
        attention = nn.MultiHeadDotProductAttention(
            config.heads,
            dtype=config.dtype,
            attention_fn=config.attention_fn,
            qkv_dot_general=config.dot_general,
            out_dot_general=config.dot_general,
            decode=self.decode,
            name="attention",
        )
        x += attention(norm(name="attention_norm")(x), mask=mask)
        normed = norm(name="mlp_norm")(x)
        if config.experts:
            return x + Experts(config, name="experts")(normed)
        hidden = dense(4 * config.width, name="up")(normed)
        return x + dense(config.width, name="down")(nn.gelu(hidden))


class GPT(nn.Module):
    config: Config
    decode: bool = False

    @nn.compact
    def __call__(
        self, tokens: jax.Array, first_position: jax.Array | int = 0, labels: jax.Array | None = None
    ) -> jax.Array:
        """The logits or, given `labels`, the mean loss."""
        config = self.config
        # Rows are cast only after the lookup, so that the many gradients of a common token add up in float32.
        embed = nn.Embed(config.vocabulary, config.width, name="tokens")
        places = nn.Embed(config.context, config.width, name="positions")
        x = (embed(tokens) + places(first_position + jnp.arange(tokens.shape[1]))).astype(config.dtype)
        mask = nn.make_causal_mask(tokens) if config.passes_mask and not self.decode else None
        if config.checkpoint_policy:
            block = nn.remat(Block, prevent_cse=False, policy=config.checkpoint_policy)(
                config, self.decode, name="blocks"
            )
            stacked = {"variable_axes": {"params": 0, "cache": 0}, "split_rngs": {"params": True}}
            x, _ = nn.scan(lambda block, x, _: (block(x, mask), None), length=config.layers, **stacked)(block, x, None)
        else:
            for layer in range(config.layers):
                x = Block(config, self.decode, name=f"block{layer}")(x, mask)
        x = nn.LayerNorm(epsilon=1e-5, dtype=config.dtype, name="norm")(x)
        table = embed.embedding.astype(config.dtype)
        if labels is not None:
            return jax_hopper.linear_cross_entropy(
                x, table, labels, transpose_w=True, reduction="mean", implementation=config.implementation
            )
        return jnp.einsum("btd,vd->btv", x, table, _dot_general=config.dot_general).astype(jnp.float32)


@functools.partial(jax.jit, static_argnames=("config", "length", "temperature"))
def sample(
    config: Config, params: Any, prompt: jax.Array, length: int, temperature: float, rng: jax.Array
) -> jax.Array:
    """Continues `prompt` to `length` tokens, one at a time through Flax's cache. A temperature of 0 is greedy."""
    model = GPT(config, decode=True)
    cache_types = jax.eval_shape(model.init, rng, jnp.zeros((1, length), jnp.int32))["cache"]

    def step(position: jax.Array, state: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        tokens, cache = state
        variables = {"params": params, "cache": cache}
        logits, changed = model.apply(variables, tokens[position].reshape(1, 1), position, mutable=["cache"])
        noise = jax.random.gumbel(jax.random.fold_in(rng, position), logits.shape)
        drawn = jnp.argmax(logits + temperature * noise).astype(tokens.dtype)
        following = jnp.where(position + 1 < len(prompt), tokens[position + 1], drawn)
        return tokens.at[position + 1].set(following), changed["cache"]

    start = jnp.pad(prompt, (0, length - len(prompt))), jax.tree.map(jnp.zeros_like, cache_types)
    return jax.lax.fori_loop(0, length - 1, step, start)[0]
