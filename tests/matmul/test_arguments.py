"""What the arguments mean at the door, and what bad ones say."""

import functools

import jax
import numpy as np
import pytest

import jax_hopper
from jax_hopper import dot_general, gated_matmul, matmul, ragged_dot
from tests import machine
from tests.matmul.cases import E4M3, E5M2
from tests.matmul.judge import normal


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


GOOD = {
    matmul: {"a": ones(2, 5, 8), "b": ones(8, 3)},
    gated_matmul: {"x": ones(5, 8), "w_gate": ones(8, 3), "w_up": ones(8, 3)},
    ragged_dot: {"lhs": ones(5, 8), "rhs": ones(2, 8, 3), "group_sizes": ones(2, dtype=np.int32)},
    dot_general: {"lhs": ones(5, 8), "rhs": ones(8, 3), "dimension_numbers": (((1,), (0,)), ((), ()))},
}
INTEGERS = {"a": ones(5, 8, dtype=np.int8), "b": ones(8, 3, dtype=np.int8)}


@pytest.mark.parametrize(
    ("function", "bad", "error", "message"),
    [
        (matmul, {"a": 1.0}, ValueError, "a must have at least one axis"),
        (matmul, {"b": None}, TypeError, "b must be an array of numbers, got NoneType"),
        (
            matmul,
            {"b": ones(7, 3)},
            ValueError,
            r"b must be \[..., K, N\] with K = 8, as a is \(2, 5, 8\) and transpose_b is False, got \(7, 3\)",
        ),
        (matmul, {"b": ones(1, 3)}, ValueError, "K = 8"),
        (matmul, {"transpose_b": True}, ValueError, r"b must be \[..., N, K\] with K = 8"),
        (matmul, {"transpose_b": True, "b": ones(8)}, ValueError, "transpose_b needs b"),
        (matmul, {"transpose_b": "yes"}, TypeError, "transpose_b must be True or False"),
        (matmul, {"b": ones(3, 8, 3)}, ValueError, r"batch axes of a \(2, 5, 8\) and b \(3, 8, 3\) must broadcast"),
        (matmul, {"bias": ones(5)}, ValueError, r"bias must broadcast to \[..., M, N\] = \(2, 5, 3\), got \(5,\)"),
        (matmul, {"bias": ones(4, 2, 5, 3)}, ValueError, "bias must broadcast"),
        (matmul, {"bias": ones(3, dtype=np.complex64)}, TypeError, "bias must be an array of real numbers"),
        (
            matmul,
            {"a_scale": ones(5)},
            ValueError,
            r"a_scale must broadcast to \[..., M, 1\] = \(2, 5, 1\), got \(5,\)",
        ),
        (matmul, {"a_scale": ones(3)}, ValueError, "a_scale must broadcast"),
        (matmul, {"b_scale": ones(5, 1)}, ValueError, r"b_scale must broadcast to \[..., 1, N\]"),
        (matmul, {"b_scale": "1"}, TypeError, "b_scale must be an array"),
        (matmul, {"activation": "tanh"}, ValueError, "activation must be one of .*'silu'.*got 'tanh'"),
        (matmul, {"activation": lambda gate, up: gate}, TypeError, "function of one scalar, since there is no gate"),
        (matmul, {"activation": lambda x: x > 0}, TypeError, "activation must return one float scalar, got .*bool"),
        (matmul, {"activation": lambda x: x * ones(3)}, TypeError, r"must return one float scalar, got .*\(3,\)"),
        (matmul, {**INTEGERS, "activation": jax.nn.sigmoid}, TypeError, "activation needs float operands, got int8"),
        (matmul, {"b": ones(8, 3, dtype=E4M3)}, TypeError, "a is float32, b is float8_e4m3fn"),
        (matmul, {"precision": "best"}, ValueError, "precision must be"),
        (matmul, {"preferred_element_type": "wide"}, TypeError, "preferred_element_type must be a dtype"),
        (matmul, {"preferred_element_type": np.int32, "bias": 1}, TypeError, "preferred_element_type must be a float"),
        (matmul, {"implementation": "cublas"}, ValueError, "implementation must be one of"),
        (matmul, {**INTEGERS, "activation": "relu"}, TypeError, "activation needs float operands, got int8"),
        (matmul, {**INTEGERS, "implementation": "triton"}, ValueError, "cannot run: the kernels take .*got int8"),
        (gated_matmul, {"w_gate": ones(7, 3)}, ValueError, r"w_gate must be \[..., K, N\] with K = 8, as x is"),
        (gated_matmul, {"w_up": ones(8, 4)}, ValueError, r"w_up must have shape of w_gate = \(8, 3\), got \(8, 4\)"),
        (gated_matmul, {"activation": None}, ValueError, "activation must be one of"),
        (gated_matmul, {"activation": jax.nn.softmax}, TypeError, "a function of one scalar, or two"),
        (gated_matmul, {"transpose_w": True}, ValueError, r"w_gate must be \[..., N, K\] with K = 8"),
        (gated_matmul, {"transpose_w": "yes"}, TypeError, "transpose_w must be True or False"),
        (gated_matmul, {"w_up": None}, ValueError, r"must hold both weights as \[..., K, 2, N\], got \(8, 3\)"),
        (gated_matmul, {"w_up": None, "w_gate": ones(8, 2, 3), "transpose_w": True}, ValueError, r"\[..., 2, N, K\]"),
        (
            gated_matmul,
            {"w_up": None, "w_gate": ones(7, 2, 3)},
            ValueError,
            r"\[..., K, 2, N\] with K = 8.*\(7, 2, 3\)",
        ),
        (ragged_dot, {"transpose_rhs": True}, ValueError, r"rhs must be \[G, N, K\] with K = 8"),
        (ragged_dot, {"lhs": ones(2, 5, 8)}, ValueError, r"lhs must be \[M, K\]"),
        (ragged_dot, {"rhs": ones(2, 7, 3)}, ValueError, r"rhs must be \[G, K, N\] with K = 8"),
        (ragged_dot, {"rhs": ones(0, 8, 3)}, ValueError, "at least one group"),
        (ragged_dot, {"group_sizes": ones(3, dtype=int)}, ValueError, r"group_sizes must have shape \[G\] = \(2,\)"),
        (ragged_dot, {"group_sizes": ones(2)}, TypeError, "group_sizes must be an array of integers"),
        (ragged_dot, {"group_offset": ones(1, dtype=int)}, ValueError, "group_offset must be None"),
        (dot_general, {"dimension_numbers": ((1,), (0,))}, TypeError, "dimension_numbers must be"),
        (dot_general, {"dimension_numbers": (((-1,), (0,)), ((), ()))}, TypeError, "distinct axes of lhs"),
        (dot_general, {"dimension_numbers": (((1,), (0,)), ((0,), (0,)))}, TypeError, "distinct axes of rhs"),
        (dot_general, {"dimension_numbers": (((0,), (0,)), ((), ()))}, TypeError, "axes of equal size"),
    ],
)
def test_bad_argument_is_named_while_tracing(function, bad, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: function(**GOOD[function] | bad))


def test_named_kernel_on_a_cpu_says_why():
    on_cpu = jax.device_put(GOOD[matmul], jax.devices("cpu")[0])
    with pytest.raises(jax_hopper.ToolchainError, match="need an NVIDIA GPU, and this call is for cpu"):
        matmul(**on_cpu, implementation="triton")


def test_an_activation_may_return_a_python_float():
    a, b = ones(4, 8), ones(8, 3)
    np.testing.assert_array_equal(matmul(a, b, activation=lambda x: 0.5), np.full((4, 3), 0.5))
    np.testing.assert_array_equal(gated_matmul(a, b, b, activation=lambda gate: 0.5), np.full((4, 3), 4))


def test_float64_keeps_its_accuracy():
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        a, b = normal((5, 8), np.float64) / 3, normal((8, 3), np.float64) / 3
        got = matmul(a, b, b[0], activation="relu", implementation=None if jax.default_backend() == "cpu" else "xla")
    np.testing.assert_allclose(got, np.maximum(a @ b + b[0], 0), rtol=1e-12)


@pytest.mark.parametrize("implementation", ["xla", None])
def test_differentiating_a_float8_operand_raises(implementation):
    def total(a, b):
        return matmul(a.astype(E4M3), b.astype(E5M2), implementation=implementation).sum()

    for argument, name in enumerate("ab"):
        with pytest.raises(TypeError, match=f"{name} is float8 and cannot be differentiated"):
            jax.grad(total, argument)(ones(8, 16), ones(16, 8))


def test_float8_training_can_bring_its_own_gradient():
    @jax.custom_vjp
    def linear(x, w):
        return matmul(x.astype(E4M3), w.astype(E4M3), preferred_element_type=np.float32)

    def backward(w, grad):
        return matmul(grad.astype(E5M2), w.astype(E4M3), transpose_b=True, preferred_element_type=np.float32), None

    linear.defvjp(lambda x, w: (linear(x, w), w), backward)
    np.testing.assert_array_equal(jax.grad(lambda x: linear(x, ones(16, 32)).sum())(ones(8, 16)), 32)


@pytest.mark.parametrize("implementation", ["xla", None, "triton"])
@pytest.mark.parametrize("empty", range(4), ids="BMKN".__getitem__)
def test_empty_arrays_give_what_jax_gives_with_no_launch(empty, implementation):
    batch, rows, depth, columns = (0 if axis == empty else 8 for axis in range(4))
    arrays = ones(batch, rows, depth), ones(depth, columns), ones(columns)
    sizes = np.array([rows], np.int32)

    def ours(a, b, bias):
        call = {"implementation": implementation}
        flat = a.reshape(batch * rows, depth)
        return (
            matmul(a, b, bias, activation="relu", **call),
            gated_matmul(a, b, b, **call),
            ragged_dot(flat, b[None], sizes, **call),
        )

    def theirs(a, b, bias):
        flat = a.reshape(batch * rows, depth)
        return jax.nn.relu(a @ b + bias), jax.nn.silu(a @ b) * (a @ b), jax.lax.ragged_dot(flat, b[None], sizes)

    def with_gradients(function, *arrays):
        results, pullback = jax.vjp(function, *arrays)
        return results, pullback(results)

    got, want = (jax.jit(functools.partial(with_gradients, function))(*arrays) for function in (ours, theirs))
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), got, want)
    assert "triton" not in machine.lower_for_cuda(functools.partial(with_gradients, ours), *arrays).as_text()
