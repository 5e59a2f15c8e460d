"""A Llama in Flax whose ops can be exchanged, with the same parameters whichever are used."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from benchmarks.experts import by_hand

_DTYPE = jnp.bfloat16  # Of the computation. Parameters are float32.


@dataclasses.dataclass(frozen=True)
class Shape:
    """By default, that of Llama 3.2 1B."""

    layers: int = 16
    width: int = 2048
    heads: int = 32
    key_heads: int = 8
    head_size: int = 64
    hidden: int = 8192
    vocabulary: int = 128256
    experts: int = 0  # If there are any, they replace the MLP, and `hidden` is that of each.
    top_k: int = 0


def _swiglu(x: jax.Array, w_gate: jax.Array, w_up: jax.Array) -> jax.Array:
    return nn.silu(x @ w_gate) * (x @ w_up)


def _flax_attention(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    # linen takes no grouped heads.
    key, value = (jnp.repeat(x, query.shape[2] // x.shape[2], axis=2) for x in (key, value))
    return nn.dot_product_attention(query, key, value, mask=nn.make_causal_mask(query[..., 0, 0], dtype=bool))


def _plain_loss(x: jax.Array, table: jax.Array, labels: jax.Array) -> jax.Array:
    logits = jnp.einsum("btd,vd->btv", x, table).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


_plain_moe = functools.partial(by_hand, jax.lax.ragged_dot)


@dataclasses.dataclass(frozen=True)
class Ops:
    """By default, stock Flax's."""

    causal_attention: Callable[..., jax.Array] = _flax_attention
    swiglu: Callable[..., jax.Array] = _swiglu
    dot_general: Callable[..., jax.Array] = jax.lax.dot_general
    loss: Callable[..., jax.Array] = _plain_loss
    moe: Callable[..., jax.Array] = _plain_moe
    checkpoints_layers: bool = False


def _rotate(x: jax.Array) -> jax.Array:
    """RoPE, on `[batch, length, heads, head size]`."""
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * 500_000.0 ** (-jnp.arange(half) / half)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


_norm = functools.partial(nn.RMSNorm, epsilon=1e-5, dtype=_DTYPE)


class Experts(nn.Module):
    """Routed as in Qwen3, by the renormalised best probabilities."""

    shape: Shape
    ops: Ops

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        shape, tokens = self.shape, x.reshape(-1, x.shape[-1])
        logits = nn.Dense(shape.experts, use_bias=False, dtype=jnp.float32, name="router")(tokens)
        weights, experts = jax.lax.top_k(nn.softmax(logits), shape.top_k)
        # Stored in the shape that is used, since the scan would keep a reshaped copy for the backward pass.
        w_gate_up, w_down = (
            self.param(name, nn.initializers.normal(fan_in**-0.5), (shape.experts, fan_in, *sizes))
            for name, fan_in, sizes in (
                ("gate_up", shape.width, (2, shape.hidden)),
                ("down", shape.hidden, (shape.width,)),
            )
        )
        return self.ops.moe(tokens, w_gate_up, w_down, experts, weights / weights.sum(-1, keepdims=True)).reshape(
            x.shape
        )


class Layer(nn.Module):
    shape: Shape
    ops: Ops

    @nn.compact
    def __call__(self, x: jax.Array, _: None) -> tuple[jax.Array, None]:
        shape, ops = self.shape, self.ops
        dense: Any = functools.partial(nn.Dense, use_bias=False, dtype=_DTYPE, dot_general=ops.dot_general)
        normed = _norm(name="attention_norm")(x)
        query, key, value = (
            dense(heads * shape.head_size, name=name)(normed).reshape(*x.shape[:2], heads, shape.head_size)
            for name, heads in (("query", shape.heads), ("key", shape.key_heads), ("value", shape.key_heads))
        )
        attended = ops.causal_attention(_rotate(query), _rotate(key), value)
        x += dense(shape.width, name="out")(attended.reshape(*x.shape[:2], -1))
        normed = _norm(name="mlp_norm")(x)
        if shape.experts:
            return x + Experts(shape, ops, name="experts")(normed), None
        w_gate, w_up = (
            self.param(name, nn.initializers.lecun_normal(), (shape.width, shape.hidden)).astype(_DTYPE)
            for name in ("gate", "up")
        )
        return x + dense(shape.width, name="down")(ops.swiglu(normed, w_gate, w_up)), None


class Llama(nn.Module):
    shape: Shape
    ops: Ops = Ops()

    @nn.compact
    def __call__(self, tokens: jax.Array, labels: jax.Array) -> jax.Array:
        """The mean loss."""
        shape, ops = self.shape, self.ops
        embed = nn.Embed(shape.vocabulary, shape.width, name="tokens")
        layer = nn.remat(Layer, prevent_cse=False) if ops.checkpoints_layers else Layer
        layers = nn.scan(layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=shape.layers)
        x, _ = layers(shape, ops, name="layers")(embed(tokens).astype(_DTYPE), None)
        return ops.loss(_norm(name="norm")(x), embed.embedding.astype(_DTYPE), labels)
