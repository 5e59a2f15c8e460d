"""Each operation gives JAX's result in a kernel, and intervals never exclude a result."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_hopper.spec.scalar import intervals, lowering
from tests.machine import PORTABLE
from tests.mods.operations import ON_FLOATS, ON_INTEGERS

_FLOATS = (0.0, 1e-6, 0.2, 0.5, 1.0, 1.4, 1.5, 2.0, 2.5, 3.0, 7.0, 300.0, 3e9, np.inf)
_INTEGERS = (0, 1, 2, 3, 7, 8, 31, 32, 100, 2**16, -1, -2, -7, -100)
DTYPES = ["float32", "int32", "uint32", "int8"]


def values(dtype):
    if dtype == "float32":
        return np.array([*_FLOATS, *(-x for x in _FLOATS[1:]), np.nan, 0.1, 0.3, 5.0, -0.3], dtype)
    return np.array([*_INTEGERS, np.iinfo(dtype).min, np.iinfo(dtype).max]).astype(dtype)


def functions(dtype):
    return ON_FLOATS if dtype == "float32" else ON_INTEGERS


def programs(dtype):
    return lowering.programs(lambda x, y: {name: f(x, y) for name, f in functions(dtype).items()}, *np.zeros(2, dtype))


def assert_same(got, dtype, x, y):
    with jax.default_device(jax.devices("cpu")[0]):
        want = jax.jit(lambda x, y: {name: jax.vmap(f)(x, y) for name, f in functions(dtype).items()})(x, y)
    for name, result in jax.device_get(got).items():
        assert result.dtype == want[name].dtype, name
        pair = (np.asarray(x, np.float64) for x in (result, want[name]))
        # Its `1 + tanh` cancels, in JAX too.
        absolute = 1e-6 if name == "gelu" else 1e-30
        np.testing.assert_allclose(*pair, 2e-5 * jnp.issubdtype(result.dtype, jnp.floating), absolute, err_msg=name)


@pytest.mark.parametrize("dtype", DTYPES)
def test_programs_compute_what_their_functions_do(dtype):
    x, y = np.array([*itertools.product(values(dtype), repeat=2)]).T
    got = jax.jit(lambda x, y: {name: jnp.broadcast_to(f(x, y), x.shape) for name, f in programs(dtype).items()})(x, y)
    assert_same(got, dtype, x, y)


@pytest.mark.parametrize("implementation", [PORTABLE])
@pytest.mark.parametrize("dtype", DTYPES)
def test_kernels_compute_what_jax_does(dtype, implementation):
    from tests.mods.kernel import elementwise

    x, y = np.array([*itertools.product(values(dtype), repeat=2)]).T
    assert_same(jax.jit(lambda x, y: elementwise(programs(dtype), x, y))(x, y), dtype, x, y)


@pytest.mark.parametrize("dtype", DTYPES)
def test_intervals_hold_every_result(dtype):
    rng, pool = np.random.default_rng(0), np.sort(values(dtype))
    # Runs of neighbours, so that some are narrow.
    places = rng.integers(len(pool), size=(2, 4000, 1)) + rng.integers(
        rng.integers(1, 6, (2, 4000, 1)), size=(2, 4000, 4)
    )

    @jax.jit
    def escapes(x, y):
        ends, found = [intervals.Interval(own.min(1, keepdims=True), own.max(1, keepdims=True)) for own in (x, y)], {}
        for name, program in programs(dtype).items():
            (low, high), result = intervals.bounds(program, ends), program(x, y)
            found[name] = ((result < low) | (result > high) | ((result != result) & (low == low))).any()
        return found

    assert [name for name, has_escaped in escapes(*pool[places % len(pool)]).items() if has_escaped] == []


@pytest.mark.parametrize(
    ("function", "term"),
    [
        (lambda s, x: s + x * x, 9),
        (lambda s, x: x + s, 3),
        (lambda s, x: s - x, -3),
        (lambda s, x: x - s, None),
        (lambda s, x: s + s, None),
        (lambda s, x: s + x * jax.lax.stop_gradient(s), None),
        (lambda s, x: 2 * s + x, None),
    ],
)
def test_only_a_term_that_is_added_to_the_bare_score_serves_as_a_bias(function, term):
    addend = lowering.programs(lambda s, x: {"value": function(s, x)}, *np.zeros(2, np.float32))["value"].addend()
    assert (addend and addend(jnp.nan, jnp.float32(3))) == term
