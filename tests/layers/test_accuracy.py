"""One suite over every implementation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_hopper
from tests import derivatives, machine
from tests.layers import cases
from tests.machine import thorough


@pytest.mark.parametrize("implementation", [thorough("xla"), None, *machine.KERNELS])
@pytest.mark.parametrize("name", cases.CASES)
def test_results_and_gradients_meet_the_accuracy_rule(name, implementation):
    cases.CASES[name]().check(implementation)


@pytest.mark.parametrize("implementation", [thorough(None), *machine.KERNELS_ON_GPU])
@pytest.mark.parametrize("name", cases.VARIANTS)
def test_variants_meet_it_too(name, implementation):
    cases.VARIANTS[name]().check(implementation)


@pytest.mark.parametrize("implementation", ["xla", pytest.param("portable", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", cases.FLOAT32)
def test_float32_under_x64_strict_promotion_and_debug_nans(name, implementation):
    with (
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.debug_nans(True),
    ):
        cases.FLOAT32[name]().check(implementation)


@pytest.mark.parametrize("implementation", machine.KERNELS_ON_GPU)
@pytest.mark.parametrize("name", cases.HUGE)
def test_many_tiles_for_each_cta(name, implementation):
    cases.HUGE[name]().check(implementation)


@pytest.mark.parametrize("implementation", machine.ROUTES)
def test_float16_keeps_the_small_probabilities_of_50257_words(implementation):
    """Times the cotangent they are below float16's range, though their sum over the tokens is not."""
    call = cases.cross_entropy((16,), 8, 50257, np.float16, spread=0.001)
    call.arrays["x"] *= 200
    cotangents = {"loss": np.full(16, 1e-3, np.float32)}
    got = jax.jit(functools.partial(call.with_gradients, implementation))(call.arrays, cotangents)
    want, is_unlabelled = call.reference(call.arrays, call.options, cotangents), np.ones(50257, bool)
    is_unlabelled[call.options["labels"].clip(0)] = False
    np.testing.assert_allclose(got["loss"], want["loss"], rtol=2e-6)
    np.testing.assert_allclose(got["w"][:, is_unlabelled], want["w"][:, is_unlabelled], rtol=1e-3, atol=2.0**-24)


@pytest.mark.parametrize("implementation", machine.ROUTES)
def test_huge_logits_and_padding_of_nan(implementation):
    """Each token's logits are equal, and far above or below the zeros that pad its chunk."""
    x = jnp.array([[2**20], [-(2**20)], [np.nan]], jnp.bfloat16) * jnp.ones(8, jnp.bfloat16)
    options = {"weights": np.array([1, 1, np.nan]), "reduction": "mean", "implementation": implementation}
    loss = functools.partial(jax_hopper.linear_cross_entropy, labels=np.array([0, 0, -1]), **options)
    got, (x_grad, w_grad) = jax.jit(jax.value_and_grad(loss, (0, 1)))(x, jnp.ones((8, 4), jnp.bfloat16))
    np.testing.assert_allclose(got, np.log(4), rtol=1e-6)
    assert not x_grad.any() and not w_grad.any()


@pytest.mark.parametrize("implementation", machine.ROUTES)
@pytest.mark.parametrize("gap", [30, 80, 500])
def test_a_word_far_above_the_first_ones(gap, implementation):
    """The first words set the scale of a summed loss's terms. Only the second chunk has such a word."""
    call = cases.cross_entropy((260,), 8, 304, reduction="sum")
    call.arrays["x"][:, 0], call.arrays["w"][0] = np.arange(260) >= 250, gap * (np.arange(304) == 200)
    call.options["labels"][255:] = 200
    call.check(implementation)


@pytest.mark.parametrize("implementation", machine.ROUTES)
@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_a_nearly_certain_label_keeps_its_small_gradient(reduction, implementation):
    call = cases.cross_entropy((16,), 8, 16, reduction=reduction)
    call.arrays["x"][:], call.arrays["w"][:] = np.eye(8)[0], 10 * np.eye(8, 16)
    call.options["labels"][:] = 0
    cotangents = jax.tree.map(np.ones_like, call.cotangents())
    got = jax.jit(functools.partial(call.with_gradients, implementation))(call.arrays, cotangents)
    want = call.reference(call.arrays, call.options, cotangents)
    for name in ("x", "w"):
        np.testing.assert_allclose(got[name].astype(np.float32), want[name], rtol=2**-6)


def test_z_loss_may_cancel_the_slope_of_the_log_sum_exp():
    x, w, labels = jnp.ones((8, 8), jnp.bfloat16), jnp.full((8, 1), -0.25, jnp.bfloat16), np.zeros(8, np.int32)
    loss = functools.partial(jax_hopper.linear_cross_entropy, labels=labels, z_loss=0.25, reduction="sum")
    np.testing.assert_array_equal(jax.jit(jax.grad(loss))(x, w).astype(np.float32), 0.25)


@pytest.mark.parametrize(("weight", "want"), [(0.125, 100), (0, 0)])
def test_float16_hidden_values_are_weighted_before_they_are_rounded(weight, want):
    x, up, down = (jnp.full(*given, jnp.float16) for given in (((2, 8), 4), ((2, 8, 8), 10), ((2, 8, 8), 2**-10)))
    output = jax.jit(jax_hopper.moe)(x, up, up, down, np.zeros((2, 1), np.int32), np.full((2, 1), weight, np.float32))
    np.testing.assert_array_equal(output, want)


@pytest.mark.parametrize("implementation", machine.ROUTES)
def test_id_outside_the_experts_adds_nothing_even_of_nan(implementation):
    call = cases.moe((9,), 2, 3, 8, 16, biases=["down"])
    call.options["experts"][:2] = [[-1, 3], [2**40, -(2**40)]]
    run = jax.jit(functools.partial(call.with_gradients, implementation, cotangents=call.cotangents()))
    spoilt = jax.tree.map(np.copy, call.arrays)
    spoilt["x"][:2] = spoilt["weights"][:2] = np.nan
    got = run(spoilt)
    jax.tree.map(np.testing.assert_array_equal, got, run(call.arrays))
    assert not any(got[name][:2].any() for name in ("output", "x", "weights")) and not got["w_up"][1].any()


@pytest.mark.parametrize("implementation", machine.ROUTES)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_nan_stays_with_its_own_expert_and_token(dtype, implementation):
    """Token 0 alone chooses expert 0, and none chooses expert 2."""
    ones, experts = functools.partial(jnp.ones, dtype=dtype), np.array([[0], [1], [1], [-1]])

    def results(x, matrices, biases):
        def layer(x, matrices, biases, weights):
            return jax_hopper.moe(x, *matrices, experts, weights, biases=biases, implementation=implementation)

        output, pullback = jax.vjp(layer, x, matrices, biases, ones((4, 1)))
        return jax.tree.leaves((output, pullback(output / 64)))

    x, others = ones((4, 8)), ([ones((3, 8, 8)) / 8] * 3, [ones((3, 8))] * 3)
    got = jax.jit(results)(x.at[0].set(np.nan), *jax.tree.map(lambda array: array.at[2].set(np.inf), others))
    for own, want in zip(got, jax.jit(results)(x, *others), strict=True):
        assert np.isfinite(own[1:]).all() and own[1].all()
        np.testing.assert_array_equal(own[1:], want[1:])


def test_a_dropped_choice_does_not_meet_the_activation_at_zero():
    def total(slope, experts):
        matrices, ones = [jnp.ones((2, 8, 8))] * 3, jnp.ones((2, 8))
        return jax_hopper.moe(ones, *matrices, experts, ones[:, :1], activation=lambda x: jnp.sqrt(slope * x)).sum()

    one, both = (jax.grad(total)(2.0, np.array([[first], [0]])) for first in (-1, 0))
    np.testing.assert_allclose([one, both], [512, 1024], 1e-5)


@pytest.mark.parametrize("implementation", machine.KERNELS_ON_GPU)
@pytest.mark.parametrize("name", ["loss", "moe", "moe_biases"])
def test_every_run_gives_the_same_bits(name, implementation):
    call = cases.HUGE[name]()
    run = jax.jit(functools.partial(call.with_gradients, implementation))
    arguments = jax.device_put((call.arrays, call.cotangents()))
    first = run(*arguments)
    for _ in range(50):
        assert jax.tree.all(jax.tree.map(jnp.array_equal, run(*arguments), first))


@pytest.mark.parametrize("implementation", [None, pytest.param("portable", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("modes", [["forward"], thorough(None)], ids=["tangents", "every mode"])
@pytest.mark.parametrize("name", cases.FLOAT32)
def test_derivatives_match_the_differences_of_the_reference(name, modes, implementation):
    call = cases.FLOAT32[name]()
    cotangents = call.cotangents()
    exact = functools.partial(call.reference, options=call.options, cotangents=cotangents)
    with jax.default_matmul_precision("highest"):
        function, allowed = functools.partial(call, implementation), derivatives.ERRORS["highest"]
        derivatives.check(function, exact, call.arrays, cotangents, allowed, modes)
