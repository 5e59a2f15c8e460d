"""The type, and the call that makes one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_hopper
from jax_hopper import Quantized, quantize
from tests.accuracy import assert_close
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


@pytest.mark.parametrize("dtype", GAPS)
def test_true_values_stay_within_the_range_of_their_source(dtype):
    x = np.array([[61500, -61500], [65504, -65504], [65504, -100]], F16)
    np.testing.assert_allclose(quantize(x, (2,), dtype).dequantize(F16), x.astype(F32), atol=65504 / 7)


@pytest.mark.parametrize("dtype", GAPS)
def test_only_the_scale_has_a_gradient(dtype):
    """The values are constant almost everywhere, so the sum is proportional to the largest element."""
    x = np.array([1, 2, 3, 4], F32) * np.array([[1e-2], [1], [1e6]], F32)
    totals, pullback = jax.vjp(lambda x: quantize(x, (4,), dtype).dequantize().sum(1), x)
    np.testing.assert_allclose(pullback(np.ones(3, F32))[0], (totals / x[:, 3])[:, None] * np.eye(4)[3], 1e-5)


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


def test_block_shape_may_name_the_axis_that_is_mapped():
    stacked = weights((3, 40, 6), I8, (1, 32, 4))
    np.testing.assert_array_equal(jax.vmap(Quantized.dequantize)(stacked), true_values(stacked))


@pytest.mark.parametrize("format", [(I8, ()), (U4, (32, 1), F16, U4)])
def test_a_saved_export_takes_and_gives_one(format):
    def layer(x, w):
        return jax_hopper.matmul(x, w, implementation="xla"), w

    x, w = normal((8, 40), BF16), weights((40, 8), *format)
    product, same = jax.export.deserialize(jax.export.export(jax.jit(layer))(x, w).serialize()).call(x, w)
    assert_close(product, layer(x, w)[0])
    np.testing.assert_array_equal(same.dequantize(), true_values(w))
    assert getattr(same.block_shape, "remainders", None) == getattr(w.block_shape, "remainders", None)


def _two_devices(style):
    return jax.set_mesh(jax.make_mesh((2,), ("model",), (style,), devices=jax.devices("cpu")[:2]))


@pytest.mark.parametrize(
    ("spec", "block_shape"), [(P("model"), (32, 1)), (P("model"), (64, 1)), (P(None, "model"), (32, 20))]
)
def test_explicit_shards_may_cut_across_blocks(spec, block_shape):
    x, w = normal((8, 96), F32), normal((96, 32), F32)
    with jax.default_device(jax.devices("cpu")[0]):
        want = true_values(quantize(w, block_shape, U4))
    with _two_devices(jax.sharding.AxisType.Explicit):
        quantized = quantize(jax.device_put(w, spec), block_shape, U4)
        assert quantized.dequantize().sharding.is_equivalent_to(jax.device_put(w, spec).sharding, 2)
        np.testing.assert_allclose(quantized.dequantize(), want, rtol=1e-6)
        for implementation in (None, "xla"):
            assert_close(jax_hopper.matmul(x, quantized, out_sharding=P(), implementation=implementation), x @ want)


def test_shard_map_refuses_shards_that_cut_across_blocks():
    dequantize = functools.partial(jax.shard_map, Quantized.dequantize, out_specs=P("model"))
    whole, partial = (weights((96, 8), I8, (size, 1)) for size in (96, 64))
    with _two_devices(jax.sharding.AxisType.Auto):
        got = dequantize(in_specs=(Quantized(P("model"), P(), None, (96, 1)),))(whole)
        np.testing.assert_array_equal(got, true_values(whole))
        with pytest.raises(ValueError, match="Shards inside shard_map must hold whole blocks"):
            dequantize(in_specs=P("model"))(partial)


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
        (lambda: jax.tree.map(jnp.transpose, weights((64, 8), I8, (32, 1))).dequantize(), ValueError, "do not fit"),
        (lambda: quantize(np.ones(8), (1, 4)), ValueError, r"more axes than x, whose shape is \(8,\)"),
        (lambda: Quantized(VALUES, np.ones((1, 8), np.uint8)).dequantize(), TypeError, "Bitcast exponents"),
        (lambda: quantize(np.ones(8), 4), TypeError, "block_shape must be a tuple"),
        (lambda: quantize(np.ones(8), (0,)), ValueError, "must have positive sizes"),
        (lambda: quantize(np.ones(8), (4,), BF16), TypeError, "dtype must be one of"),
        (lambda: quantize(VALUES, (4,)), TypeError, "x must be an array of floats"),
    ],
)
def test_bad_argument_says_why(make, error, message):
    with pytest.raises(error, match=message):
        make()
