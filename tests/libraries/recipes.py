"""Runs the code of docs/other-libraries.md, and judges a model that it has changed."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jax_hopper
from tests.machine import lower_for_cuda

PAGE = Path(__file__).parents[2] / "docs/other-libraries.md"
ON_KERNELS = [("attention", "short"), ("attention backward", "short")]


def run(heading, index=0):
    """Runs one of the blocks under a heading, and returns the names that it defines."""
    section = PAGE.read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    names = {"__name__": "recipe"}
    exec(re.findall(r"```python\n(.*?)```", section, re.DOTALL)[index], names)
    return names


def replace_jax_nn(monkeypatch):
    monkeypatch.setattr(jax.nn, "dot_product_attention", jax.nn.dot_product_attention)
    run("A model that calls cuDNN", 1)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def mask(*shape):
    """Each query sees the first key, at least."""
    return (normal(*shape) > 0) | (np.arange(shape[-1]) == 0)


def _differentiated(function):
    def both(*arguments):
        output, pullback = jax.vjp(function, *arguments)
        return output, pullback(jax.tree.map(jnp.cos, output))

    return both


def with_gradients(function, *arguments):
    """Traces anew each time, so it sees whatever a recipe has replaced."""
    return jax.jit(_differentiated(function))(*arguments)


def kernels(function, *arguments):
    return [(record.op, record.kernel) for record in jax_hopper.explain(_differentiated(function), *arguments)]


def assert_lowers_to_kernels(function, *arguments):
    """For short sequences. It needs the `unbuilt` fixture."""
    assert kernels(function, *arguments) == ON_KERNELS
    text = lower_for_cuda(_differentiated(function), *arguments).as_text()
    assert re.findall(r"triton_kernel_call\.attention_short_(forward|backward)\b", text) == ["forward", "backward"]


def assert_close(got, want, tolerance=2e-5):
    """The tolerance is a share of the largest value, or of 1 if that is larger."""
    for x, y in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        x, y, dtypes = np.float32(x), np.float32(y), (x.dtype, y.dtype)
        assert dtypes[0] == dtypes[1]
        np.testing.assert_allclose(x, y, rtol=0, atol=tolerance * max(np.abs(y).max(), 1), strict=True)


def assert_drops(weights, rate):
    """Of attention weights that are all 1 before dropout, as [batch, heads, queries, keys]."""
    kept = np.asarray(weights) != 0
    np.testing.assert_allclose(np.asarray(weights)[kept], 1 / (1 - rate), rtol=1e-5)
    assert abs(kept.mean() - (1 - rate)) < 4 * np.sqrt(rate * (1 - rate) / kept.size)
    assert (kept[0] != kept[1]).any() and (kept[:, 0] != kept[:, 1]).any()
