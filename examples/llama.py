"""A model in Llama's format. It takes the tokens of any number of sequences in one row."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import safetensors.flax
from tokenizers import Tokenizer

import jax_hopper
from examples import checkpoints

_LAYER = (
    *("input_layernorm", "post_attention_layernorm"),
    *(f"self_attn.{name}_proj" for name in "qkvo"),
    *(f"mlp.{name}_proj" for name in ("gate", "up", "down")),
)
_EXPECTED = {
    "model_type": "llama",
    "hidden_act": "silu",
    "rope_scaling": None,
    "attention_bias": False,
    "mlp_bias": False,
}


class Config(NamedTuple):
    layers: int
    key_heads: int
    head_size: int
    rope_theta: float
    epsilon: float
    stop_tokens: tuple[int, ...]


def load(name: str, dtype: Any = jnp.bfloat16) -> tuple[Config, dict[str, Any], Tokenizer]:
    """`name` is a model on Hugging Face, or a folder with its files. The layers' weights are stacked."""
    file = functools.partial(checkpoints.file, name)
    settings = json.loads(Path(file("config.json")).read_text())
    rope = settings.get("rope_parameters") or {"rope_type": "default", "rope_theta": settings.get("rope_theta", 1e4)}
    for key, expected in (_EXPECTED | {"rope_type": "default"}).items():
        if (found := (rope | settings).get(key, expected)) != expected:
            raise ValueError(f"This example needs a {key} of {expected!r}, and {name} has {found!r}.")
    heads, stop = settings["num_attention_heads"], settings["eos_token_id"]
    config = Config(
        settings["num_hidden_layers"],
        settings.get("num_key_value_heads") or heads,
        settings.get("head_dim") or settings["hidden_size"] // heads,
        rope["rope_theta"],
        settings["rms_norm_eps"],
        tuple(stop) if isinstance(stop, list) else (stop,),
    )
    stored = safetensors.flax.load_file(file("model.safetensors"))
    weights = {key.removeprefix("model.").removesuffix(".weight"): x.astype(dtype) for key, x in stored.items()}
    params = {
        "embedding": weights["embed_tokens"],
        "layers": {key: jnp.stack([weights[f"layers.{at}.{key}"] for at in range(config.layers)]) for key in _LAYER},
        "norm": weights["norm"],
        "head": weights["embed_tokens" if settings.get("tie_word_embeddings") else "lm_head"],
    }
    return config, params, Tokenizer.from_file(file("tokenizer.json"))


def in_int8(params: dict[str, Any]) -> dict[str, Any]:
    """The layers' matrices get a scale for each output."""
    matrices = {key: w for key, w in params["layers"].items() if key.endswith("_proj")}
    narrow = {key: jax_hopper.quantize(w, (1, w.shape[-1]), jnp.int8) for key, w in matrices.items()}
    return params | {"layers": params["layers"] | narrow}


def _norm(config: Config, x: jax.Array, gain: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return gain * (wide * jax.lax.rsqrt((wide**2).mean(-1, keepdims=True) + config.epsilon)).astype(x.dtype)


def _rotated(config: Config, x: jax.Array, positions: jax.Array) -> jax.Array:
    angles = positions[:, None, None] * config.rope_theta ** -(jnp.arange(0, config.head_size, 2) / config.head_size)
    (first, second), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)


def hidden[Cache](
    config: Config, params: Any, tokens: jax.Array, positions: jax.Array, attend: Callable[..., Any], cache: Cache
) -> tuple[jax.Array, Cache]:
    """`attend(cache, layer, query, key, value)` gives the output of attention and the new cache."""

    def layer(state: tuple[jax.Array, Cache], own: tuple[jax.Array, Any]) -> tuple[tuple[jax.Array, Cache], None]:
        (x, cache), (index, weights) = state, own

        def dense(name: str, y: jax.Array) -> jax.Array:
            return jax_hopper.matmul(y, weights[f"{name}_proj"], transpose_b=True)

        y = _norm(config, x, weights["input_layernorm"])
        q, k, v = (dense(f"self_attn.{name}", y).reshape(len(x), -1, config.head_size) for name in "qkv")
        output, cache = attend(cache, index, _rotated(config, q, positions), _rotated(config, k, positions), v)
        x += dense("self_attn.o", output.reshape(len(x), -1))
        y = _norm(config, x, weights["post_attention_layernorm"])
        gated = jax_hopper.gated_matmul(y, weights["mlp.gate_proj"], weights["mlp.up_proj"], transpose_w=True)
        return (x + dense("mlp.down", gated), cache), None

    return jax.lax.scan(layer, (params["embedding"][tokens], cache), (jnp.arange(config.layers), params["layers"]))[0]


def logits(config: Config, params: Any, x: jax.Array) -> jax.Array:
    return jnp.matmul(_norm(config, x, params["norm"]), params["head"].T, preferred_element_type=jnp.float32)
