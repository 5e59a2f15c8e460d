"""What the arguments mean at the API boundary, and what bad ones say."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_hopper
from jax_hopper import linear_cross_entropy as loss
from jax_hopper import moe
from tests.matmul.test_arguments import ones


def for_loss(T=5, D=8):
    return {"x": ones(2, T, D), "w": ones(D, 3), "labels": ones(2, T, dtype=int)}


def for_moe(T=5, D=8, F=6, K=2):
    matrices = {"w_gate": ones(3, D, F), "w_up": ones(3, D, F), "w_down": ones(3, F, D)}
    return {"x": ones(T, D), **matrices, "experts": ones(T, K, dtype=int), "weights": ones(T, K)}


GOOD = {loss: for_loss(), moe: for_moe()}


@pytest.mark.parametrize(
    ("function", "bad", "error", "message"),
    [
        (loss, {"x": 1.0}, ValueError, r"x must be \[..., D\], got a scalar"),
        (loss, {"x": ones(2, 5, 8, dtype=int)}, TypeError, "x must be an array of floats"),
        (loss, {"w": ones(8, 3, dtype=jnp.float8_e5m2)}, TypeError, "w must be an array of floats of 16 bits or more"),
        (
            loss,
            {"w": ones(3, 8)},
            ValueError,
            r"w must be \[D, V\] with D = 8, as x is \(2, 5, 8\) and transpose_w is False, got \(3, 8\)",
        ),
        (loss, {"transpose_w": True}, ValueError, r"w must be \[V, D\] with D = 8"),
        (loss, {"w": ones(8, 0)}, ValueError, "at least one word"),
        (loss, {"labels": ones(2, 5)}, TypeError, "labels must be an array of integers"),
        (loss, {"labels": ones(5, dtype=int)}, ValueError, r"labels must have shape .* = \(2, 5\), got \(5,\)"),
        (loss, {"weights": ones(2)}, ValueError, "weights must broadcast to the shape of labels"),
        (loss, {"z_loss": ones(2)}, ValueError, "z_loss must be a single number"),
        (loss, {"softcap": 0}, ValueError, "softcap must be positive"),
        (loss, {"reduction": None}, ValueError, "reduction must be one of .*'mean'.*got None"),
        (loss, {"return_entropy": "yes"}, TypeError, "return_entropy must be True or False"),
        (loss, {"implementation": "cublas"}, ValueError, "implementation must be one of"),
        (moe, {"x": 1.0}, ValueError, r"x must be \[..., D\], got a scalar"),
        (
            moe,
            {"w_gate": ones(3, 7, 6)},
            ValueError,
            r"w_gate must be \[E, D, F\] with D = 8, since transpose_w is False, got \(3, 7, 6\)",
        ),
        (moe, {"w_up": ones(2, 8, 6)}, ValueError, r"w_up must be \[E, D, F\] with E = 3, D = 8, F = 6"),
        (moe, {"w_down": ones(3, 8, 6)}, ValueError, r"w_down must be \[E, F, D\] with E = 3, F = 6, D = 8"),
        (moe, {"w_down": None}, TypeError, "w_down must be an array of floats"),
        (moe, {"transpose_w": True}, ValueError, r"w_gate must be \[E, F, D\] with D = 8"),
        (moe, {"w_up": None}, ValueError, r"w_gate must be \[E, D, 2, F\] with D = 8, since w_up is None"),
        (moe, {"w_up": None, "transpose_w": True}, ValueError, r"w_gate must be \[E, 2, F, D\]"),
        (moe, {"w_gate": None, "w_up": None}, ValueError, "w_gate and w_up are both None"),
        (moe, {"w_gate": None, "w_up": ones(0, 8, 6), "w_down": ones(0, 6, 8)}, ValueError, "at least one expert"),
        (moe, {"experts": ones(5, 2)}, TypeError, "experts must be an array of integers"),
        (moe, {"experts": ones(5, dtype=int)}, ValueError, r"experts must have .* \[5, top_k\], got \(5,\)"),
        (moe, {"weights": ones(5, 1)}, ValueError, r"weights must have shape of experts = \(5, 2\)"),
        (moe, {"biases": ones(3, 6)}, ValueError, r"biases must be a tuple \(gate, up, down\)"),
        (moe, {"biases": (None, None, ones(3, 6))}, ValueError, r"down bias must have shape \[E, D\] = \(3, 8\)"),
        (moe, {"w_gate": None, "biases": (ones(3, 6), None, None)}, ValueError, "gate's entry in biases must be None"),
        (moe, {"w_gate": None, "activation": jnp.add}, TypeError, "one scalar, since there is no gate"),
    ],
)
def test_bad_argument_is_named_while_tracing(function, bad, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: function(**GOOD[function] | bad))


@pytest.mark.parametrize("function", GOOD)
def test_symbolic_sizes_are_refused(function):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("tokens, 8"), np.float32)
    with pytest.raises(ValueError, match=r"x does not suit this layer.* some are symbolic"):
        jax.eval_shape(lambda x: function(**GOOD[function] | {"x": x}), x)


def test_label_past_the_vocabulary_gives_nan_and_a_mean_of_nothing_gives_zero():
    @jax.jit
    @jax.value_and_grad
    def mean(x, labels):
        return loss(x, ones(8, 3), labels, reduction="mean")

    value, grad = mean(ones(2, 8), np.array([3, 0], np.int8))
    assert np.isnan(value) and np.isnan(grad[0]).all() and np.isfinite(grad[1]).all()
    value, grad = mean(ones(2, 8), np.array([-1, -100], np.int8))
    assert value == 0 and not grad.any()


@pytest.mark.parametrize(
    ("function", "empty", "each"),
    [(loss, "T", 0), (loss, "D", np.log(3)), *((moe, axis, 0) for axis in "TDFK")],
)
def test_empty_arrays(function, empty, each):
    arrays = (for_loss if function is loss else for_moe)(**{empty: 0})
    x, run = arrays.pop("x"), functools.partial(function, **arrays)
    value, grad = jax.jit(lambda x: (run(x), jax.grad(lambda x: run(x).sum())(x)))(x)
    assert value.shape == (x.shape[:-1] if function is loss else x.shape) and grad.shape == x.shape and not grad.any()
    np.testing.assert_allclose(value, each, rtol=1e-6)


def test_float32_experts_beside_a_16_bit_token_are_multiplied_in_16_bits(unbuilt):
    def layer(w_up):
        return moe(
            **for_moe(F=8) | {"x": ones(8, dtype=jnp.bfloat16), "w_up": w_up, "experts": [0, 2], "weights": [1, 2]}
        )

    both = lambda w: (layer(w), jax.grad(lambda w: layer(w).sum())(w))  # noqa: E731
    assert [(x.shape, x.dtype) for x in jax.eval_shape(both, ones(3, 8, 8))] == [
        ((8,), jnp.bfloat16),
        ((3, 8, 8), np.float32),
    ]
    assert {record.kernel for record in jax_hopper.explain(both, ones(3, 8, 8))} == {"hopper"}


def test_weights_may_be_a_mask():
    x, w, labels, mask = ones(4, 8), jnp.eye(8, dtype=jnp.bfloat16), jnp.arange(4), jnp.arange(4) < 3
    got, want = (jax_hopper.linear_cross_entropy(x, w, labels, weights=own, implementation="xla") for own in (mask, 1))
    assert (got == jnp.where(mask, want, 0)).all() and want.all()
