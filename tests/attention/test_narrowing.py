"""NumPy's 64-bit numbers and Python's integers, which JAX would narrow to 32 bits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_hopper
from jax_hopper import attention
from tests.attention.cases import F32, normal

QKV = tuple(normal(3, 2, 6, 2, 8, dtype=F32))
IDS = np.array([[0, 0, 1, 1, 2, -1], [2, 1, 1, 0, 0, 0]])
MOST, LEAST = np.iinfo(np.int64).max, np.iinfo(np.int64).min
CAUSAL = np.tri(6, dtype=bool)


def spread(step, first=0):
    return np.where(IDS < 0, LEAST, IDS * step + first)


SAME = {
    "far offsets within a far window": (
        {"query_offset": np.array([2**40, 2**40 + 1]), "local_window_size": (2**40 + 2, 0)},
        {"query_offset": np.array([0, 1]), "local_window_size": (2, None)},
    ),
    "ids past int32": ({"segment_ids": spread(1, 2**31)}, {"segment_ids": IDS}),
    "ids alike in 32 bits": ({"segment_ids": spread(2**32)}, {"segment_ids": IDS}),
    "far padding": ({"segment_ids": spread(1)}, {"segment_ids": IDS}),
    "unsigned ids": ({"segment_ids": (IDS + 1).astype(np.uint64) << 62}, {"segment_ids": IDS + 1}),
    "a list that NumPy takes for floats": (
        {"segment_ids": np.where(IDS < 0, -1, IDS.astype(object) + 2**63).tolist()},
        {"segment_ids": IDS},
    ),
    "ids past 64 bits": ({"segment_ids": (IDS.astype(object) << 70).tolist()}, {"segment_ids": IDS}),
    "a pair with different ids": (
        {"segment_ids": (spread(2**32, 2**62), (np.maximum(IDS, 1) * 2**32 + 2**62).astype(np.uint64))},
        {"segment_ids": (IDS, np.maximum(IDS, 1))},
    ),
    "ranges": ({"key_ranges": (np.full(6, LEAST + 3), np.full(6, MOST))}, {}),
    "ranges of Python's": ({"key_ranges": (-(10**30), 2**31)}, {}),
    "lengths": (
        {"key_value_seq_lengths": np.array([2**32 + 1, 3], np.uint64), "query_seq_lengths": [4, 2**64]},
        {"key_value_seq_lengths": [6, 3], "query_seq_lengths": [4, 6]},
    ),
    "offsets": (
        {"is_causal": True, "query_offset": np.array([2**32, -(2**32)])},
        {"is_causal": True, "query_offset": [6, -6]},
    ),
    "integer mask": ({"mask": CAUSAL * 2**32}, {"mask": CAUSAL}),
    "tiny mask": ({"mask": CAUSAL * 1e-60}, {"mask": CAUSAL}),
    "integer bias": ({"bias": np.where(CAUSAL, 0, LEAST)}, {"mask": CAUSAL}),
    "bias of float64's least": ({"bias": np.full(6, np.finfo(float).min)}, {"bias": np.full(6, np.finfo(F32).min)}),
    "bias of float64's most": ({"bias": np.eye(6) * np.finfo(float).max}, {"mask": np.eye(6, dtype=bool)}),
    "infinite bias": ({"bias": np.full(6, -np.inf)}, {"mask": False}),
}


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("name", SAME)
def test_wide_argument_means_what_a_narrow_one_does(name, x64):
    with jax.enable_x64(x64):
        got, want = (jax.jit(functools.partial(attention, **options))(*QKV) for options in SAME[name])
    np.testing.assert_allclose(got, want, atol=1e-6, equal_nan=False, strict=True)


def test_traced_float64_bias_stays_finite_in_a_float32_softmax():
    wide, narrow = (options["bias"] for options in SAME["bias of float64's least"])
    with jax.enable_x64(True):
        np.testing.assert_array_equal(jax.jit(attention)(*QKV, wide), jax.jit(attention)(*QKV, narrow))


@pytest.mark.parametrize("layout", ["contiguous", "zigzag"])
def test_wide_ids_stay_apart_in_a_ring(layout):
    def run(ids):
        ring = functools.partial(jax_hopper.ring_attention, axis_name="ring", layout=layout, segment_ids=ids)
        return jax.jit(jax.vmap(ring, axis_name="ring"))(*normal(3, 2, 2, 6, 2, 8, dtype=F32))

    np.testing.assert_array_equal(run(spread(2**32)), run(IDS))


def test_zigzag_keeps_wide_numpy_ids():
    np.testing.assert_array_equal(jax_hopper.from_zigzag(jax_hopper.to_zigzag(IDS << 32, 3), 3), IDS << 32, strict=True)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("segment_ids", lambda _: attention(*QKV, segment_ids=(jnp.asarray(IDS), spread(2**32)))),
        ("query_seq_lengths", lambda traced: attention(*QKV, query_seq_lengths=[traced, np.int64(2**32)])),
        ("array", lambda _: jax_hopper.to_zigzag([[*spread(2**32)[1]]], 3)),
    ],
)
def test_integer_that_cannot_be_kept_raises(name, call):
    with pytest.raises(ValueError, match=rf"{name} holds -?\d+, which would wrap"):
        jax.eval_shape(call, 1)


def test_merge_keeps_a_finite_residual_finite():
    part = QKV[0], np.full((2, 6, 2), -1e300)
    np.testing.assert_array_equal(jax_hopper.merge_attention(part, part)[0], QKV[0])


def test_group_size_beyond_int32_takes_the_remaining_rows():
    lhs, rhs = normal(8, 4, dtype=F32), normal(2, 4, 4, dtype=F32)
    got, want = (jax_hopper.ragged_dot(lhs, rhs, np.array([3, size])) for size in (2**32 + 1, 5))
    np.testing.assert_array_equal(got, want)
