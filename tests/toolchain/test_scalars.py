"""Numbers reach a kernel in the types that it declares, and integers of any size reach it whole."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_hopper
from jax_hopper.toolchain import stack

if reason := stack.why_unavailable():
    pytest.skip(reason, allow_module_level=True)

import jax_triton
import triton
import triton.language as tl

from jax_hopper.toolchain import compiler
from jax_hopper.toolchain.protobuf import fields
from tests.toolchain.kernels import payload

X = np.zeros((64, 64), np.float32)
U32, U64 = 4, 6  # Fields of a parameter.


def declaring(declared):
    def kernel(x, number, y):
        tl.store(y, number)

    kernel.__annotations__ = {} if declared is None else {"number": declared}
    return triton.jit(kernel)


def call(kernel, x, number):
    return jax_hopper.triton_call(x, number, kernel=kernel, out_type=X, grid=1)


def parameters(call):
    return [dict(fields(parameter)) for number, parameter in fields(call) if number == 5]


@pytest.fixture
def signatures(offline, monkeypatch):
    seen, build = [], compiler.build
    monkeypatch.setattr(compiler, "build", lambda source, gpu: seen.append(source.signature) or build(source, gpu))
    return seen


@pytest.mark.parametrize(
    ("declared", "number", "kind", "sent"),
    [
        (tl.int64, 2**30, "i64", {U64: 2**30}),
        (tl.int64, 1, "i64", {U64: 1}),
        ("tl.int64", -2, "i64", {U64: 2**64 - 2}),
        (tl.uint32, 2**31, "u32", {U32: 2**31}),
        (tl.int8, -1, "i8", {U32: 255}),
        (tl.int1, 1, "u1", {U32: 1}),
        (tl.float64, 0.1, "fp64", {U64: 0x3FB999999999999A}),
        (tl.float32, 16, "fp32", {U32: 0x41800000}),
        (tl.bfloat16, 1.5, "bf16", {U32: 0x3FC0}),
        (None, -(2**31), "i32", {U32: 2**31}),
        (None, 2**31, "i64", {U64: 2**31}),
        (None, np.int64(2**40), "i64", {U64: 2**40}),
        (None, 2**63, "u64", {U64: 2**63}),
        (None, 1.0, "fp32", {U32: 0x3F800000}),
        (None, 1, "constexpr", None),
    ],
)
def test_number_is_compiled_and_sent_in_one_type(declared, number, kind, sent, signatures):
    launch = dict(fields(payload(lambda x: call(declaring(declared), x, number), X)))[1]
    assert signatures[0]["number"] == kind
    assert parameters(launch)[1:-1] == ([] if sent is None else [sent])


@pytest.mark.parametrize(
    ("declared", "number", "error", "message"),
    [
        (tl.int32, 2**31, ValueError, "number has the type i32, which cannot hold 2147483648"),
        (tl.uint64, -1, ValueError, "number has the type u64, which cannot hold -1"),
        (tl.int64, 0.5, ValueError, "number has the type i64, which cannot hold 0.5"),
        (None, 2**64, ValueError, "number has the type u64, which cannot hold 18446744073709551616"),
        ("*fp32", 0, TypeError, r"number is declared as \*fp32"),
    ],
)
def test_number_that_its_type_cannot_hold_is_refused(declared, number, error, message):
    with pytest.raises(error, match=message):
        call(declaring(declared), X, number)


@triton.autotune([triton.Config({}, num_warps=warps) for warps in (1, 2)], key=[])
@triton.heuristics({"IS_LARGE": lambda arguments: arguments["pair"][1] >= 2**31})
@triton.jit
def mixed(one, tile, unit: tl.int64, pair, y, IS_LARGE: tl.constexpr):
    tl.static_assert(IS_LARGE)
    tl.store(y, tl.sum(tile.load([0, 0])) + one + unit + pair[0] + pair[1])


def test_numbers_keep_their_places_among_other_arguments_in_each_config(offline):
    def tuned(x):
        tile = jax_triton.TensorDescriptor.from_array(x, [64, 64])
        return jax_hopper.triton_call(1, tile, 1, (1, 2**33), kernel=mixed, out_type=X, grid=1)

    configs = [dict(fields(x))[1] for number, x in fields(dict(fields(payload(tuned, X)))[2]) if number == 2]
    assert [parameters(config)[5:-1] for config in configs] == [[{U64: 1}, {U32: 1}, {U64: 2**33}]] * 2


def test_descriptor_with_an_axis_past_31_bits_is_refused():
    tile = jax_triton.TensorDescriptor(X, (2**31, 64), (64, 1), (64, 64))
    with pytest.raises(jax_hopper.ToolchainError, match=r"descriptor of shape \(2147483648, 64\), but an axis"):
        jax_hopper.triton_call(1, tile, 1, (1, 2**33), kernel=mixed, out_type=X, grid=1)


@pytest.mark.parametrize("implementation", ["hopper", "portable"])
def test_bias_with_a_stride_past_31_bits_is_sent_whole(implementation, offline):
    def attend(x, bias):
        return jax_hopper.attention(x, x, x, bias=bias, implementation=implementation)

    x, bias = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in ((1, 8193, 32, 64), (1, 32, 8193, 8193)))
    assert {U64: bias.size} in parameters(dict(fields(payload(attend, x, bias)))[1])


@triton.jit
def spread(stride: tl.int64, unit: tl.int64, large, byte: tl.int8, half: tl.bfloat16, double: tl.float64, y):
    lanes = tl.arange(0, 4)
    tl.store(y + lanes, (lanes * stride) >> 30)
    tl.store(y + 4 + lanes, (lanes * unit * 1073741824) >> 30)
    tl.store(y + 8 + lanes, (lanes - large) >> 31)
    tl.store(y + 12, byte)
    tl.store(y + 13, half)
    tl.store(y + 14, (double - 1) * 1099511627776.0)


def spread_out():
    numbers = 2**30, 1, 2**31, -3, 1.5, 1 + 2**-40
    return jax_hopper.triton_call(*numbers, kernel=spread, out_type=np.zeros(15, np.float32), grid=1)


def test_kernel_of_many_types_is_built_with_them(signatures):
    payload(spread_out)
    assert list(signatures[0].values()) == ["i64", "i64", "i64", "i8", "bf16", "fp64", "*fp32"]


@pytest.mark.gpu
def test_kernel_computes_in_the_declared_types():
    np.testing.assert_array_equal(spread_out(), [0, 1, 2, 3, 0, 1, 2, 3, -1, -1, -1, -1, -3, 1.5, 1])


@pytest.mark.gpu("hopper")
@pytest.mark.xdist_group("large")
def test_bias_with_a_stride_past_31_bits_reaches_the_last_head():
    @jax.jit
    def attend(x):
        # Query t of head h sees the key (t + h) % 8193 alone.
        heads, queries, keys = jnp.ogrid[:32, :8193, :8193]
        bias = jnp.where(keys == (queries + heads) % 8193, 0, -jnp.inf).astype(x.dtype)
        return jax_hopper.attention(x, x, x, bias=bias[None], implementation="hopper")

    x = jax.random.normal(jax.random.key(0), (1, 8193, 32, 64), jnp.bfloat16)
    want = np.stack([np.roll(np.float32(x[0, :, head]), -head, 0) for head in range(32)], 1)
    np.testing.assert_allclose(np.float32(attend(x)[0]), want, rtol=2**-7)
