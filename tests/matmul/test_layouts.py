"""Weights in the layouts of real checkpoints, and activations that are functions."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.ad_checkpoint import saved_residuals

import jax_hopper
from tests import accuracy, machine, programs
from tests.accuracy import assert_close, gradients
from tests.matmul import cases, reference
from tests.matmul.judge import normal

# From the gate's and up's [..., K, N]: the weights that are passed, and whether they are transposed.
LAYOUTS = {
    "[K, N]": (lambda gate, up: [gate, up], False),
    "[N, K]": (lambda gate, up: [gate.mT, up.mT], True),
    "[K, 2, N]": (lambda gate, up: [np.stack([gate, up], -2)], False),
    "[2, N, K]": (lambda gate, up: [np.stack([gate.mT, up.mT], -3)], True),
}


def swiglu(gate, up):
    """It reads an array, which leaves it to XLA."""
    return jax.nn.silu(gate) * up * jnp.ones(2)[(gate > 0).astype(int)]


@pytest.mark.parametrize("implementation", [machine.thorough("xla"), None, *machine.KERNELS])
@pytest.mark.parametrize(
    ("layout", "activation", "left", "right", "dtype"),
    [
        ("[K, 2, N]", swiglu, (2, 65, 72), (72, 200), jnp.bfloat16),
        ("[2, N, K]", swiglu, (3, 40, 16), (3, 16, 24), np.float16),
        ("[N, K]", lambda x: swiglu(x, 1), (33, 72), (72, 40), jnp.bfloat16),
    ],
)
def test_activation_after_the_products_meets_the_accuracy_rule(layout, activation, left, right, dtype, implementation):
    (x, *weights), (stored, transposed) = cases.gated(left, right, dtype).arrays.values(), LAYOUTS[layout]
    options = {"activation": activation, "transpose_w": transposed, "implementation": implementation}
    cotangent = normal((*left[:-1], right[-1]), dtype, seed=9)

    def results(*arrays):
        output, pullback = jax.vjp(functools.partial(jax_hopper.gated_matmul, **options), *arrays)
        return output, *pullback(cotangent)

    def expected(rounding):
        found = reference.results(
            "gated_matmul", {"x": x, "w_gate": weights[0], "w_up": weights[1]}, {}, cotangent, rounding
        )
        return found["output"], found["x"], *stored(found["w_gate"], found["w_up"])

    for got, want, naive in zip(jax.jit(results)(x, *stored(*weights)), expected(None), expected(dtype), strict=True):
        assert (got.shape, got.dtype) == (want.shape, dtype)
        assert np.abs(np.asarray(got, np.float64) - want).max() <= accuracy.allowed_error(want, naive, dtype)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_gated_weights_and_their_gradients_are_never_copied(layout, unbuilt):
    stored, transposed = LAYOUTS[layout]
    function = functools.partial(jax_hopper.gated_matmul, transpose_w=transposed, implementation="hopper")
    lowered = machine.lower_for_cuda(gradients(function), normal((40, 64)), *stored(*normal((2, 64, 72))))
    assert programs.makers(lowered, [64 * 72, 2 * 64 * 72]) == {"custom_call"}


def test_transposed_ragged_weights_and_their_gradient_are_never_copied(unbuilt):
    def function(lhs, rhs):
        return jax_hopper.ragged_dot(lhs, rhs, np.array([1, 2, 3]), transpose_rhs=True, implementation="hopper")

    lowered = machine.lower_for_cuda(gradients(function), normal((40, 64)), normal((3, 72, 64)))
    assert programs.makers(lowered, [3 * 64 * 72]) == {"custom_call"}


def test_activation_is_given_scalars_and_may_close_over_what_is_learnt():
    def ours(x, w, bias, slope):
        def leaky(value):
            return jax.lax.cond(value > 0, lambda: value, lambda: slope * value)

        return jax_hopper.matmul(x, w, bias, activation=leaky, a_scale=0.5, transpose_b=True)

    def theirs(x, w, bias, slope):
        return jax.nn.leaky_relu(0.5 * x @ w.T + bias, slope)

    arrays = *(normal(shape, np.float32) for shape in ((2, 5, 8), (3, 8), (3,))), np.float32(0.3)
    with jax.default_device(jax.devices("cpu")[0]):
        assert_close(*(jax.jit(gradients(function))(*arrays) for function in (ours, theirs)))


def test_gradient_of_a_function_keeps_the_two_products_alone():
    function = functools.partial(jax_hopper.gated_matmul, activation=swiglu)
    kept = saved_residuals(function, normal((40, 64)), normal((64, 2, 72)))
    assert [x.str_short() for x, source in kept if "argument" not in source] == ["bfloat16[40,2,72]"]


@pytest.mark.parametrize("weights", [[(8, 8), (8, 8)], [(8, 2, 8)]])
@pytest.mark.parametrize("activation", [jax.nn.relu, cases.MISH, cases.OF_BOTH])
def test_function_runs_in_the_kernels_epilogue(activation, weights, unbuilt):
    function = functools.partial(jax_hopper.gated_matmul, activation=activation)
    lowered = machine.lower_for_cuda(function, normal((24, 8)), *map(normal, weights))
    assert programs.makers(lowered, [24 * 8, 24 * 2 * 8]) == {"custom_call"}


@pytest.mark.parametrize("implementation", machine.IMPLEMENTATIONS)
def test_function_need_not_read_its_arguments(implementation):
    x, w = normal((8, 8)), normal((8, 2, 8))
    function = functools.partial(jax_hopper.gated_matmul, implementation=implementation)
    output, pullback = jax.vjp(functools.partial(function, activation=lambda gate, up: jnp.float32(3)), x, w)
    assert (output == 3).all() and not any(grad.any() for grad in pullback(output))


def test_derivatives_are_those_of_the_function_as_it_was_when_called():
    def layers(multiply, x):
        for slope in (2.0, 3.0):
            x = multiply(x, jnp.eye(2), activation=lambda value: slope * jax.nn.softplus(value))  # noqa: B023
        return x[0, 0]

    # At zero, only the rule of `softplus` gives its higher derivatives.
    ours, theirs = (
        lambda x, multiply=multiply: layers(multiply, jnp.full((2, 2), x))
        for multiply in (jax_hopper.matmul, lambda x, w, activation: activation(x @ w))
    )
    with jax.default_device(jax.devices("cpu")[0]):
        for _ in range(3):
            ours, theirs = jax.grad(ours), jax.grad(theirs)
            assert_close(jax.jit(ours)(0.0), jax.jit(theirs)(0.0))


def test_function_whose_rule_raises_serves_a_call_with_no_gradient():
    doubled = jax.custom_jvp(lambda x: 2 * x)
    doubled.defjvp(lambda *_: 1 / 0)
    ones = jnp.ones((8, 8), jnp.bfloat16)
    assert (jax_hopper.matmul(ones, ones, activation=doubled) == 16).all()


def test_functions_that_differ_in_their_rule_alone_are_told_apart():
    straight_through = jax.custom_jvp(jnp.floor)
    straight_through.defjvps(lambda tangent, *_: tangent)
    ones = jnp.ones((8, 8), jnp.bfloat16)
    for activation, want in ((jnp.floor, 0), (straight_through, 8)):
        assert (jax.grad(lambda x, f=activation: jax_hopper.matmul(x, ones, activation=f).sum())(ones) == want).all()


@pytest.mark.parametrize(
    "call",
    [
        lambda module, x: jax_hopper.gated_matmul(x, x, x, activation=module),
        lambda module, x: jax_hopper.attention(*[x[:, None]] * 3, score_mod=lambda score, *_: module(score)),
    ],
)
def test_parameters_that_a_function_would_create_do_not_leak(call):
    class Model(nn.Module):
        is_made_first: bool

        @nn.compact
        def __call__(self, x):
            module = nn.PReLU()
            if self.is_made_first:
                module(jnp.zeros(()))
            return call(module, x)

    with jax.default_device(jax.devices("cpu")[0]):
        with pytest.raises(RuntimeError, match=r"stores a value that it makes.*calling the module once outside"):
            Model(False).init(jax.random.key(0), jnp.ones((8, 8)))
        (slope,) = jax.tree.leaves(Model(True).init(jax.random.key(0), jnp.ones((8, 8))))
    assert slope == np.float32(0.01)
