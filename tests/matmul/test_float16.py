"""A gradient that float16 can hold is right, whatever the size of the values on the way to it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_hopper
from tests import machine
from tests.accuracy import gradients
from tests.matmul import reference
from tests.matmul.judge import Call

F16, F32 = np.float16, np.float32
ROWS, SIZE = 64, 16
WIDE = {"preferred_element_type": F32}
GENERAL = {"dimension_numbers": (((1,), (0,)), ((), ()))}
RAGGED = {"group_sizes": np.array([23, 41], np.int32)}


def about(size, *shape, dtype=F16):
    """Positive, so that no sum cancels and each element can be judged by itself."""
    return (size * np.random.default_rng(shape).uniform(1, 1.25, shape)).astype(dtype)


def product(function, left, right, cotangent, terms=None, **options):
    """Of operands and a cotangent of about these sizes."""
    names = {"matmul": ("a", "b"), "gated_matmul": ("x", "w_gate")}.get(function, ("lhs", "rhs"))
    operands = about(left, ROWS, SIZE), about(right, *[2] * (function == "ragged_dot"), SIZE, SIZE)
    call = Call(function, dict(zip(names, operands, strict=True)) | (terms or {}), options)
    return call, about(cotangent, ROWS, SIZE, dtype=options.get("preferred_element_type", F16))


def gated(x, gate, up, cotangent):
    return product("gated_matmul", x, gate, cotangent, {"w_up": about(up, SIZE, SIZE)})


def uneven(function, axes, **options):
    """Diagonal operands keep a cotangent's rows and columns apart. Each is as small as its partner is large."""
    sizes = np.where(np.arange(SIZE) % 2, 2.0**14, 2.0**-14)
    diagonal = np.diag(1 / sizes).astype(F16)
    cotangent = about(1, SIZE, SIZE, dtype=F32) * (sizes**1.75).astype(F32).reshape(axes)
    operands = {"lhs": diagonal, "rhs": diagonal[None] if function == "ragged_dot" else diagonal}
    return Call(function, operands, WIDE | options), cotangent


CASES = {
    "tiny_cotangent": lambda: product("dot_general", 1e3, 1e3, 2e-8, **GENERAL, **WIDE),
    "huge_cotangent": lambda: product("dot_general", 1e-3, 1e-3, 1e5, **GENERAL, **WIDE),
    "bfloat16_cotangent": lambda: product("matmul", 1e3, 1e3, 2e-8, preferred_element_type=jnp.bfloat16),
    "uneven_rows": lambda: uneven("dot_general", (-1, 1), **GENERAL),
    "uneven_columns": lambda: uneven("dot_general", (1, -1), **GENERAL),
    "ragged_tiny": lambda: product("ragged_dot", 1e3, 1e3, 2e-8, **RAGGED, **WIDE),
    "ragged_huge": lambda: product("ragged_dot", 1e-3, 1e-3, 1e5, **RAGGED, **WIDE),
    "small_scale": lambda: product("matmul", 1e3, 1e3, 1, {"a_scale": np.asarray(2e-8, F32)}),
    "large_scale": lambda: product("matmul", 1e-3, 1e-3, 1, {"b_scale": np.asarray(1e5, F32)}),
    "small_slope": lambda: product("matmul", 2e3, 0, 1e-3, {"bias": about(-10, SIZE, dtype=F32)}, activation="silu"),
    "argument_underflows": lambda: product(
        "matmul", 1e-2, 1e-2, 1e4, {"a_scale": np.asarray(1e-6, F32)}, activation="relu"
    ),
    "argument_overflows": lambda: product("matmul", 1e2, -1e2, 1, activation="silu"),
    "gated_tiny": lambda: gated(2e3, 1e-6, 1e-6, 1e-6),
    "gated_huge": lambda: gated(1e-3, 1e3, 1e3, 1e4),
    "gated_sums_overflow": lambda: gated(1e2, 1e-4, 1e2, 1e-4),
}


def assert_right(got, want):
    """Element by element, wherever float16 holds the value: to a rounding of the cotangent and one of the result."""
    holds = np.abs(want) < 6e4
    np.testing.assert_allclose(np.asarray(got, np.float64)[holds], want[holds], rtol=2e-3, atol=2.0**-24)


@pytest.mark.parametrize("implementation", machine.IMPLEMENTATIONS)
@pytest.mark.parametrize("name", CASES)
def test_gradients_keep_their_range(name, implementation):
    call, cotangent = CASES[name]()
    operands = {name: x for name, x in call.arrays.items() if x.dtype == F16}
    got = jax.jit(lambda x, grad: jax.vjp(lambda x: call(implementation, **x), x)[1](grad)[0])(operands, cotangent)
    with np.errstate(all="ignore"):
        want = reference.results(call.function, call.arrays, call.options, cotangent)
    assert any((np.abs(want[name]) < 6e4).any() for name in operands)
    for name in operands:
        assert got[name].dtype == F16
        assert_right(got[name], want[name])


@pytest.mark.parametrize("implementation", ["xla", None])
@pytest.mark.parametrize("dtype", [np.int8, np.int32])
def test_an_integer_operand_leaves_the_cotangent_its_range(dtype, implementation):
    def loss(w):
        return 2e-8 * jax_hopper.matmul(np.ones((4096, 8), dtype), w, **WIDE, implementation=implementation).sum()

    assert_right(jax.grad(loss)(jnp.ones((8, 8), F16)), np.full((8, 8), 4096 * 2e-8))


@pytest.mark.parametrize("implementation", ["xla", None])
def test_an_operand_is_not_narrowed_before_its_scale(implementation):
    a, b = np.full((8, 8), 2**17, np.int32), np.eye(8, dtype=F16)
    np.testing.assert_array_equal(jax_hopper.matmul(a, b, a_scale=2.0**-10, implementation=implementation), 2**7)


@pytest.mark.parametrize("implementation", ["xla", *machine.ROUTES])
def test_the_shares_of_a_gated_gradient_cancel_before_they_are_rounded(implementation):
    """Both products are 32 in the first column, where SiLU is the identity. So each share is 32 times a weight."""
    x, w_gate = np.zeros((8, 8), F16), np.zeros((8, 8), F16)
    x[:, 0], w_gate[0, 0], w_gate[1, 0] = 1, 32, 4096
    w_up = w_gate.copy()
    w_up[1, 0] = -4092
    got = jax.grad(lambda x: jax_hopper.gated_matmul(x, w_gate, w_up, implementation=implementation).sum())(x)
    assert_right(got[:, 1], np.full(8, 32.0 * 4))


@pytest.mark.parametrize("implementation", ["xla", *machine.ROUTES])
def test_cotangents_that_vmap_sums_keep_their_range(implementation):
    def total(w):
        layer = functools.partial(jax_hopper.matmul, np.full((8, 8), 2.0**-10, F16), w, implementation=implementation)
        return 4e4 * jax.vmap(layer)(jnp.zeros((4, 8), F16)).astype(F32).sum()

    assert_right(jax.grad(total)(jnp.zeros((8, 8), F16)), np.full((8, 8), 4 * 8 * 4e4 / 2**10))


@pytest.mark.parametrize("implementation", machine.ROUTES)
def test_gradients_that_vmap_sums_are_rounded_once(implementation):
    """Those of the two examples are 2**17 and -2**17 + 2**10."""
    x = np.stack([np.full((8, 8), value, F16) for value in (2**14, 2**7 - 2**14)])

    def total(w):
        experts = functools.partial(jax_hopper.ragged_dot, rhs=w, group_sizes=np.array([8], np.int32))
        return jax.vmap(functools.partial(experts, implementation=implementation))(x).sum()

    assert_right(jax.grad(total)(jnp.zeros((1, 8, 8), F16)), np.full((1, 8, 8), 2.0**10))


@pytest.mark.parametrize("options", [{}, {"bias": 1.0}, {"bias": 1.0, "activation": "relu"}])
def test_a_float16_cotangent_that_nothing_scales_stays_on_the_hopper_kernel(options, launched):
    like = jax.ShapeDtypeStruct((64, 64), F16)
    machine.lower_for_cuda(gradients(functools.partial(jax_hopper.matmul, **options)), like, like)
    assert [launch["name"] for launch in launched] == ["hopper_matmul"] * 3
