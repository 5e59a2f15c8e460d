"""The example of continuous batching."""

import json
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from examples import llama, serve
from tests.test_examples import downloaded


def logits_without_a_cache(config, params, tokens):
    def attend(cache, layer, *arrays):
        return jax.nn.dot_product_attention(*arrays, is_causal=True), cache

    def forward(params, tokens):
        return llama.logits(
            config, params, llama.hidden(config, params, tokens, jnp.arange(len(tokens)), attend, ())[0]
        )

    return jax.jit(jax.vmap(forward, (None, 0)))(params, tokens)


def shortfalls(config, params, requests):
    """How far each generated token's logit is below the largest, by one pass over the whole text."""
    texts = [request.prompt + request.answer for request in requests]
    logits = np.asarray(
        logits_without_a_cache(config, params, np.array([x + [0] * (max(map(len, texts)) - len(x)) for x in texts]))
    )
    return [
        own[at - 1].max() - own[at - 1, text[at]]
        for own, text, request in zip(logits, texts, requests, strict=True)
        for at in range(len(request.prompt), len(text))
    ]


def test_smollm2_gives_the_greedy_tokens_of_no_cache():
    _, (config, params, tokenizer) = downloaded("llama", "HuggingFaceTB/SmolLM2-135M-Instruct", jnp.float32)
    requests = [serve.Request(tokenizer.encode(serve.CHAT.format(text)).ids, 7) for text in serve.PROMPTS[:3]]
    with jax.default_matmul_precision("highest"):
        assert len(list(serve.Server(config, params, slots=2, rows=12, context=32, pages=4).serve(requests))) == 3
        assert not any(shortfalls(config, params, requests))
    assert tokenizer.decode(requests[0].answer) == "The capital of France is Paris."


def test_int8_weights_and_cache_keep_smollm2s_perplexity_within_two_percent():
    _, (config, params, tokenizer) = downloaded("llama", "HuggingFaceTB/SmolLM2-135M-Instruct", jnp.bfloat16)
    tokens = np.array([tokenizer.encode(topics[name]).ids[:256] for name in ("objects", "naming")])

    def logits(params, cache_dtype):
        pools, table, lengths = (
            serve.empty_pools(config, 32, cache_dtype),
            np.arange(32).reshape(2, 16),
            np.full(2, 256),
        )
        x, _ = serve.extend(config, params, pools, tokens.ravel(), np.arange(512) % 256, table, lengths, lengths)
        return llama.logits(config, params, x).reshape(2, 256, -1)

    def perplexity(params, cache_dtype):
        log_p = jax.nn.log_softmax(jax.jit(logits, static_argnums=1)(params, cache_dtype)[:, :-1])
        return float(jnp.exp(-jnp.take_along_axis(log_p, tokens[:, 1:, None], -1).mean()))

    wide, narrow = perplexity(params, jnp.bfloat16), perplexity(llama.in_int8(params), jnp.int8)
    print(wide, narrow)
    assert wide < 40 and 0 < abs(narrow / wide - 1) < 0.02


def random_model(dtype):
    """Attention's weights are large, so that it decides the tokens."""
    rng, config = np.random.default_rng(0), llama.Config(2, 2, 32, 1e4, 1e-5, (0, 1, 2, 3))

    def weights(*shape, gain=1):
        return (gain * rng.standard_normal(shape) / shape[-1] ** 0.5).astype(dtype)

    layers = {
        f"self_attn.{name}_proj": weights(2, size, 128, gain=1.5)
        for name, size in zip("qkvo", (128, 64, 64, 128), strict=True)
    }
    layers |= {f"mlp.{name}_proj": weights(2, 128, 128) for name in ("gate", "up", "down")}
    layers |= {f"{name}_layernorm": np.ones((2, 128), dtype) for name in ("input", "post_attention")}
    params = {"embedding": weights(50, 128), "layers": layers, "norm": np.ones(128, dtype), "head": weights(50, 128)}
    return config, jax.device_put(params)


@pytest.mark.parametrize(
    ("dtype", "cache_dtype", "allowed"),
    [
        (jnp.float32, None, 1e-4),
        *(pytest.param(jnp.bfloat16, x, 0.25, marks=pytest.mark.gpu("hopper")) for x in (None, jnp.int8)),
    ],
)
def test_requests_come_and_go_in_one_compiled_program(dtype, cache_dtype, allowed):
    """In bfloat16, rounding may choose among the likeliest tokens."""
    (config, params), rng = random_model(dtype), np.random.default_rng(1)
    sizes = zip(rng.integers(1, 150, 12), rng.integers(1, 30, 12), strict=True)
    requests = [serve.Request(rng.integers(50, size=length).tolist(), most) for length, most in sizes]
    with jax.default_matmul_precision("highest"):
        server = serve.Server(config, params, slots=4, rows=80, context=180, pages=24, cache_dtype=cache_dtype)
        server.pools = jax.tree.map(lambda x: (x * jnp.nan).astype(x.dtype), server.pools)
        with jax.no_tracing():
            order = [requests.index(request) for request in server.serve(requests)]
        assert max(shortfalls(config, params, requests)) <= allowed
    assert order != sorted(order) == list(range(12)) and sorted(server.free) == list(range(24))
    assert len({token for request in requests for token in request.answer}) > 20
    assert {len(x.answer) == x.most_tokens for x in requests} == {False, True}
    with pytest.raises(ValueError, match="fit in 192 tokens"):
        next(server.serve([serve.Request([1] * 190, 3)]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "gpt2"}, "model_type of 'llama'"),
        ({"rope_scaling": {"factor": 8}}, "rope_scaling of None"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_type of 'default'"),
    ],
)
def test_a_model_of_another_kind_is_refused(settings, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(ValueError, match=message):
        llama.load(str(tmp_path))
