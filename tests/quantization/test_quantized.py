"""The type, and the call that makes one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_hopper import Quantized, quantize
from tests.matmul.judge import normal
from tests.quantization.cases import BF16, E2M1, E4M3, E5M2, F16, F32, I4, I8, U4, true_values, weights

# The widest gap between two values, as a share of the largest magnitude in a block.
GAPS = {I8: 1 / 127, I4: 1 / 7, U4: 2 / 15, E4M3: 32 / 448, E5M2: 1 / 7, E2M1: 2 / 6}


@pytest.mark.parametrize("source", [BF16, F16, F32])
@pytest.mark.parametrize("dtype", GAPS)
def test_each_value_is_the_nearest_on_its_own_blocks_scale(dtype, source):
    x = (normal((2, 70, 9), F32) * np.logspace(-3, 3, 9)).astype(source)
    quantized = jax.jit(functools.partial(quantize, block_shape=(32, 1), dtype=dtype))(x)
    assert quantized.values.dtype == dtype and quantized.scales.shape == (2, 3, 9)
    assert (quantized.zero_points is not None) == (dtype == U4)
    for rows in (np.s_[:32], np.s_[32:64], np.s_[64:]):
        want = x[:, rows].astype(F32)
        error = np.abs(true_values(quantized)[:, rows] - want)
        # A bfloat16 scale is itself rounded.
        assert (error <= (GAPS[dtype] / 2 * 1.004 + 0.004 * (dtype == U4)) * np.abs(want).max(1, keepdims=True)).all()


@pytest.mark.parametrize("dtype", GAPS)
def test_zeros_stay_zeros_and_what_is_not_finite_spoils_its_own_block_alone(dtype):
    x = np.array([[0, 0], [1, np.nan], [-np.inf, 1], [3e38, -3e38], [1e-37, 0]], F32)
    got = np.asarray(quantize(x, (2,), dtype).dequantize())
    assert not got[0].any() and np.isnan(got[1:3]).all() and np.isfinite(got[3:]).all()


@pytest.mark.parametrize(
    "format", [(I8, ()), (U4, (16, 1), F16, U4), (E4M3, (32, 4)), (I4, (2, 7, 100), F32, F32), (I8, (1,))]
)
def test_dequantize_gives_the_true_values(format):
    quantized = weights((3, 40, 6), *format)
    np.testing.assert_array_equal(quantized.dequantize(), true_values(quantized))
    assert quantized.dequantize(BF16).dtype == BF16


def test_it_is_a_tree_whose_block_shape_is_static():
    stacked = weights((3, 40, 6), I8, (32, 4))
    np.testing.assert_array_equal(jax.jit(jax.vmap(Quantized.dequantize))(stacked), true_values(stacked))
    assert [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(stacked)] == [".values", ".scales"]
    assert jax.tree.map(lambda _: "anything", stacked).block_shape == (32, 4)


VALUES = np.zeros((70, 8), I8)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (
            lambda: Quantized(VALUES, np.ones(8)),
            ValueError,
            r"scales of shape \(8,\) do not fit values of shape \(70, 8\)",
        ),
        (lambda: Quantized(VALUES, np.ones((3, 8))), ValueError, r"\(3, 8\) do not fit .* or else a block_shape"),
        (lambda: Quantized(VALUES, np.ones((2, 8)), None, (32, 1)), ValueError, r"each block of \(32, 1\)"),
        (lambda: Quantized(VALUES, 1.0, np.ones((70, 3))), ValueError, r"zero_points of shape \(70, 3\) do not fit"),
        (lambda: Quantized(VALUES.astype(np.uint8), 1.0), TypeError, "values must be one of .* got uint8"),
        (lambda: Quantized(VALUES, None).dequantize(), TypeError, "scales must be an array of real numbers"),
        (lambda: jax.tree.map(jnp.transpose, weights((70, 8), I8, (32, 1))).dequantize(), ValueError, "do not fit"),
        (lambda: quantize(np.ones(8), (1, 4)), ValueError, r"more axes than x, whose shape is \(8,\)"),
        (lambda: quantize(np.ones(8), 4), TypeError, "block_shape must be a tuple"),
        (lambda: quantize(np.ones(8), (0,)), ValueError, "must have positive sizes"),
        (lambda: quantize(np.ones(8), (4,), BF16), TypeError, "dtype must be one of"),
        (lambda: quantize(VALUES, (4,)), TypeError, "x must be an array of floats"),
    ],
)
def test_bad_argument_says_why(make, error, message):
    with pytest.raises(error, match=message):
        make()
