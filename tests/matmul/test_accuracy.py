"""One suite over every implementation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_hopper
from tests import machine
from tests.matmul import cases, draws, judge


def each(table, implementations):
    return lambda test: pytest.mark.parametrize("name", table)(
        pytest.mark.parametrize("implementation", implementations)(test)
    )


def check(call, implementation):
    if implementation == "hopper" and not call.suits_hopper:
        with pytest.raises(ValueError, match="the hopper kernel takes"):
            judge.check(call, implementation)
    else:
        judge.check(call, implementation)


@each(cases.CASES, machine.IMPLEMENTATIONS)
def test_results_and_gradients_meet_the_accuracy_rule(name, implementation):
    check(cases.CASES[name](), implementation)


@each(cases.LARGE, ["xla", *machine.ROUTES])
def test_long_rows(name, implementation):
    check(cases.LARGE[name](), implementation)


@each(cases.HUGE, machine.KERNELS_ON_GPU)
def test_many_tiles_for_each_block(name, implementation):
    check(cases.HUGE[name](), implementation)


@pytest.mark.parametrize("implementation", machine.KERNELS_ON_GPU)
def test_float8_sums_stay_accurate_at_a_depth_of_16384(implementation):
    """Positive terms, which a narrow sum would drop more and more of. Enough tiles that the depth is not split."""
    a, b = (np.abs(judge.normal((rows, 16384), np.float32)).astype(cases.E4M3) for rows in (2048, 2112))
    got = jax_hopper.matmul(a, b, transpose_b=True, preferred_element_type=np.float32, implementation=implementation)
    np.testing.assert_allclose(got[-64:], a[-64:].astype(np.float64) @ b.astype(np.float64).T, rtol=1e-3)


@pytest.mark.parametrize("implementation", [None, *machine.KERNELS])
def test_nothing_passes_between_groups_or_from_past_the_last(implementation):
    call = cases.ragged(260, [0, 1, 129, 0, 70])
    results, (clean, cotangent) = judge.function(call, implementation)
    want = jax.jit(results)(clean, cotangent)
    rows = np.isin(np.arange(260), [0, *range(200, 260)])[:, None]
    spoilt = {"lhs": np.where(rows, np.nan, clean["lhs"]).astype(call.dtype), "rhs": clean["rhs"].copy()}
    spoilt["rhs"][[0, 1, 3]] = np.nan
    got = jax.jit(results)(clean | spoilt, np.where(rows, np.nan, cotangent).astype(call.dtype))
    for name, sound in {"output": np.s_[1:], "lhs": np.s_[1:], "rhs": np.array([0, 2, 3, 4])}.items():
        assert np.isfinite(got[name][sound]).all()
        np.testing.assert_array_equal(got[name][sound], want[name][sound])


@pytest.mark.parametrize("implementation", machine.IMPLEMENTATIONS)
@pytest.mark.parametrize("sizes", [[-5, 30, 2], [2**31 - 1, 2**31 - 1, 7]])
def test_wild_group_sizes_are_clipped(sizes, implementation):
    judge.check(cases.ragged(40, sizes), implementation)


@pytest.mark.parametrize("implementation", machine.KERNELS)
@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_exact", "silu"])
def test_activations_hold_far_from_zero(activation, implementation):
    bias = np.array([-1e30, -1e4, -100, 0, 100, 1e4, 1e30, np.nan], np.float32)
    zeros = jnp.zeros((8, 8), jnp.bfloat16)
    got = jax_hopper.matmul(zeros, zeros, bias, activation=activation, implementation=implementation)
    want = np.maximum(bias, 0).astype(jnp.bfloat16).astype(np.float32)
    np.testing.assert_allclose(got[0].astype(np.float32), want, rtol=0, atol=1e-30)


@pytest.mark.parametrize("implementation", [None, *machine.KERNELS])
@pytest.mark.parametrize("seed", range(16))
def test_random_contractions(seed, implementation):
    rng = np.random.default_rng(seed)
    choices = [8, 16, 24] if implementation == "hopper" else [1, 2, 3, 8, 9]
    judge.check(cases.general(*draws.contraction(rng, choices)), implementation)
