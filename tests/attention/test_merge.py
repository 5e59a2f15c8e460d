"""`merge_attention`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_hopper
from tests.attention import cases, judge
from tests.machine import ROUTES


@pytest.mark.parametrize("implementation", ROUTES)
def test_parts_of_the_keys_merge_to_the_whole_with_its_gradients(implementation):
    """The first queries see nothing in any part, and others nothing in some."""

    def in_parts(query, key, value, query_offset, **options):
        parts = (
            jax_hopper.attention(query, key[:, at], value[:, at], query_offset=query_offset - at.start, **options)
            for at in (slice(0, 40), slice(40, 41), slice(41, None))
        )
        return jax_hopper.merge_attention(*parts)

    call = judge.random_call(T=100, N=4, K=2, is_causal=True, query_offset=-7, return_residual=True)
    judge.check(call, implementation, in_parts)


def test_parts_that_saw_nothing_make_no_nan_on_the_way():
    empty = np.zeros((3, 2, 4), np.float32), np.full((3, 2), -np.inf, np.float32)
    with jax.debug_nans(True):
        results, pullback = jax.vjp(jax_hopper.merge_attention, empty, empty)
        grads = pullback(jax.tree.map(np.ones_like, empty))
    jax.tree.map(np.testing.assert_array_equal, results, empty)
    assert not any(x.any() for x in jax.tree.leaves(grads))


OUTPUT, RESIDUAL = cases.normal(3, 2, 4), cases.normal(3, 2, dtype=np.float32)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ((), "at least one part"),
        ((OUTPUT, RESIDUAL), r"Part 0 must be a pair \(output, residual\)"),
        (((OUTPUT, RESIDUAL), (OUTPUT[:1], RESIDUAL[:1])), "The outputs must have one shape"),
        (((OUTPUT, RESIDUAL.T),), r"residual of part 0 must have shape \[\*batch, T, N\] = \(3, 2\)"),
    ],
)
def test_bad_parts_are_named(parts, message):
    with pytest.raises(ValueError, match=message):
        jax_hopper.merge_attention(*parts)


def test_query_gradient_meets_the_float32_rule_where_keys_are_alike():
    def in_parts(query, key, value, **options):
        parts = zip(jnp.split(key, 4, 1), jnp.split(value, 4, 1), strict=True)
        return jax_hopper.merge_attention(
            *(jax_hopper.attention(query, *x, return_residual=True, **options) for x in parts)
        )[0]

    judge.check(cases.alike(0.05, T=64, dtype=np.float32, precision="highest"), None, in_parts)
