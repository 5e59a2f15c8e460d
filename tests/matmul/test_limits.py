"""Sizes at which offsets and grids break. They share one process, since each needs over 10 GB of the GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_hopper
from tests.machine import KERNELS_ON_GPU

pytestmark = [pytest.mark.xdist_group("large"), pytest.mark.parametrize("implementation", KERNELS_ON_GPU)]

# No power of two is a multiple of it, so an offset that wraps lands on another row.
PERIOD = 3


def small_integers(*shape):
    """Their sums are exact, so that results can be compared for equality."""
    return np.random.default_rng(shape).integers(-1, 2, shape).astype(jnp.bfloat16)


def exact(a, b):
    return (a.astype(np.float32) @ b.astype(np.float32)).astype(jnp.bfloat16)


@pytest.mark.parametrize("count", [(2**24 + 2**20,), (70000, 256)], ids=["rows", "batch"])
def test_offsets_past_32_bits_and_grids_past_65535(count, implementation):
    a, b = small_integers(PERIOD, *count[1:], 128), small_integers(*(PERIOD,) * len(count[1:]), 128, 128)

    def is_right():
        which = jnp.arange(count[0]) % PERIOD
        right = jnp.asarray(b)[which] if b.ndim == 3 else b
        got = jax_hopper.matmul(jnp.asarray(a)[which], right, implementation=implementation)
        return (got == jnp.asarray(exact(a, b))[which]).all()

    assert jax.jit(is_right)()


def test_ragged_offsets_past_32_bits(implementation):
    rows, last = 2**24 + 2**20, 99
    lhs, rhs = small_integers(PERIOD, 128), small_integers(2, 128, 128)

    def ends(sizes):
        whole = jnp.asarray(lhs)[jnp.arange(rows) % PERIOD]
        output, pullback = jax.vjp(
            lambda rhs: jax_hopper.ragged_dot(whole, rhs, sizes, implementation=implementation), rhs
        )
        return whole[-last:], output[-last:], pullback(whole)[0][1]

    tail, output, rhs_grad = jax.device_get(jax.jit(ends)(np.array([rows - last, last], np.int32)))
    np.testing.assert_array_equal(output, exact(tail, rhs[1]))
    np.testing.assert_array_equal(rhs_grad, exact(tail.T, tail))
