"""The recipes in docs/quantization.md, on checkpoints that are packed here with shifts."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_hopper

RNG = np.random.default_rng(0)
VALUES, ZEROS, SCALES = (
    RNG.integers(16, size=(256, 16)),
    RNG.permutation(32).reshape(2, 16) % 16,
    np.float16(RNG.random((2, 16))),
)


@pytest.fixture(scope="module")
def recipes():
    text, names = (Path(__file__).parents[2] / "docs/quantization.md").read_text(), {"jax": jax, "jnp": jnp}
    names["jax_hopper"] = jax_hopper
    for code in re.findall(r"```python\n(def .*?)```", text, re.DOTALL):
        exec(code, names)
    return names


def in_words(nibbles, order=range(8)):
    """Along the last axis. `order` says which of each eight lies in the lowest bits, which next, and so on."""
    return jnp.asarray(sum(nibbles[:, own::8] << 4 * at for at, own in enumerate(order)).astype(np.uint32).view("i4"))


def test_awq(recipes):
    got = recipes["awq"](*(in_words(x, [0, 2, 4, 6, 1, 3, 5, 7]) for x in (VALUES, ZEROS)), SCALES)
    np.testing.assert_array_equal(got.dequantize(), (VALUES - ZEROS.repeat(128, 0)) * SCALES.repeat(128, 0))


def test_gptq(recipes):
    """The last group is partial, and a zero point of 0 borrows from the next."""
    groups, values = RNG.permutation(224) // 128, VALUES[:224]
    got, order = recipes["gptq"](in_words(values.T).T, in_words(ZEROS) - 0x11111111, SCALES, groups)
    np.testing.assert_array_equal(got.dequantize(), ((values - ZEROS[groups]) * SCALES[groups])[np.asarray(order)])


def test_mxfp4(recipes):
    codes, powers = VALUES.reshape(2, 32, 2, 32), RNG.integers(120, 130, (2, 32, 2))
    got = recipes["mxfp4"](jnp.uint8(codes[..., ::2] | codes[..., 1::2] << 4), jnp.uint8(powers))
    want = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * (-1) ** (codes // 8) * 2.0 ** (powers[..., None] - 127)
    np.testing.assert_array_equal(got.dequantize(), want.reshape(2, 32, 64))


def test_deepseek(recipes):
    got = recipes["deepseek"](jnp.ones((192, 128), jnp.float8_e4m3fn), jnp.array([[2.0], [3.0]]))
    np.testing.assert_array_equal(got.dequantize()[:, 5], [2] * 128 + [3] * 64)
