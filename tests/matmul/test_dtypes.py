"""Dtypes, precisions and dot algorithms mean what they mean to JAX's own products."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_hopper
from tests.accuracy import gradients
from tests.machine import lower_for_cuda, thorough
from tests.matmul import cases, reference
from tests.matmul.cases import E4M3, E5M2

pytestmark = pytest.mark.filterwarnings("ignore:jax_hopper.matmul is running through XLA")

NUMBERS, SIZES = (((1,), (0,)), ((), ())), np.array([2, 1], np.int32)
TYPES = [bool, jnp.int4, np.uint8, np.int8, np.int32, E4M3, jnp.bfloat16, np.float16, np.float32, np.complex64]
PREFERRED = [None, np.float32, jnp.bfloat16, np.float16, np.int32]


def dot_general(module, a, b, **options):
    return module.dot_general(a, b, NUMBERS, **options)


def ragged_dot(module, a, b, **options):
    return module.ragged_dot(a, jnp.stack([b, b[::-1]]), SIZES, **options)


def matmul(module, a, b, **options):
    if module is jax.lax and a.dtype in (jnp.bfloat16, np.float16) and b.dtype in (jnp.int4, E4M3):
        # `jnp.matmul` refuses these weights. Ours takes them as `jax.lax` does.
        return dot_general(module, a, b, **options)
    return (jnp if module is jax.lax else module).matmul(a, b, **options)


PRODUCTS = [dot_general, ragged_dot, matmul]


def operand(dtype, shape):
    """With values that narrower types would round, and sums that are exact in float32."""
    largest = {"bool": 1, "int4": 7, "uint8": 255, "int8": 127, "float8_e4m3fn": 15, "bfloat16": 129}
    values = np.resize([largest.get(np.dtype(dtype).name, 257), 0, 1, 3, 0], shape)
    return values.astype(dtype)


def is_comparable(left, right, preferred):
    if preferred is None:
        # Two float8 operands give bfloat16.
        return not left == right == E4M3
    if left == right == jnp.int4:
        # XLA fails on JAX's own.
        return False
    # XLA rounds twice from one 16-bit type to the other, and we round once.
    return np.complex64 not in (left, right) and not (
        left == right != preferred and left.itemsize == 2 == np.dtype(preferred).itemsize
    )


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU lacks some of these products, and rounds others")
@pytest.mark.parametrize("left", TYPES, ids=lambda dtype: np.dtype(dtype).name)
@pytest.mark.parametrize("product", [dot_general, thorough(ragged_dot), thorough(matmul)])
def test_every_pair_of_dtypes_gives_what_the_namesake_gives(product, left):
    calls, arrays = {}, {np.dtype(right).name: (operand(left, (3, 2)), operand(right, (2, 4))) for right in TYPES}
    for (right, pair), preferred in itertools.product(arrays.items(), PREFERRED):
        if not is_comparable(*(x.dtype for x in pair), preferred):
            continue
        call = functools.partial(product, preferred_element_type=preferred)
        try:
            jax.eval_shape(functools.partial(call, jax.lax), *pair)
        except (TypeError, ValueError):
            with pytest.raises((TypeError, ValueError)):
                jax.eval_shape(functools.partial(call, jax_hopper), *pair)
        else:
            calls[f"{right} to {preferred}"] = call, right

    def results(module, arrays):
        return {name: call(module, *arrays[right]) for name, (call, right) in calls.items()}

    got, want = (jax.jit(functools.partial(results, module))(arrays) for module in (jax_hopper, jax.lax))
    for name in calls:
        assert got[name].dtype == want[name].dtype, name
        np.testing.assert_array_equal(*(np.asarray(x[name]).astype(complex) for x in (got, want)), name)


@pytest.mark.parametrize("implementation", ["xla", None])
def test_an_integer_is_not_rounded_on_its_way_to_a_float32_result(implementation):
    a, b = np.full((8, 8), 257, np.int32), jnp.eye(8, dtype=jnp.bfloat16)
    options = {"preferred_element_type": np.float32, "implementation": implementation}
    np.testing.assert_array_equal(jax_hopper.dot_general(a, b, NUMBERS, **options), 257)
    np.testing.assert_array_equal(jax_hopper.matmul(a, b, 1.0, **options), 258)


@pytest.mark.parametrize("product", PRODUCTS)
def test_int4_operands_give_a_wider_result(product):
    pair = jax.device_put([np.full(shape, -8, jnp.int4) for shape in ((3, 2), (2, 4))], jax.devices("cpu")[0])
    np.testing.assert_array_equal(product(jax_hopper, *pair, preferred_element_type=np.int32), 128)


@pytest.mark.parametrize("narrow", [bool, jnp.int4, np.int8, E5M2])
def test_an_operand_that_16_bits_hold_keeps_the_product_in_16_bits(narrow, launched):
    call = functools.partial(dot_general, jax_hopper, preferred_element_type=np.float32, implementation="hopper")
    lower_for_cuda(call, jax.ShapeDtypeStruct((8, 8), jnp.bfloat16), jax.ShapeDtypeStruct((8, 8), narrow))
    assert [launch["name"] for launch in launched] == ["hopper_matmul"]


def lowered(product, dtype, **options):
    function = gradients(functools.partial(product, jax_hopper, **options))
    return lower_for_cuda(function, *[jax.ShapeDtypeStruct((8, 8), dtype)] * 2).as_text()


def gated(module, a, b, **options):
    return module.gated_matmul(a, b, b, **options)


@pytest.mark.parametrize("product", [*PRODUCTS, gated])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.float32])
def test_a_dot_algorithm_reaches_xla_in_both_passes_or_is_refused(product, dtype, unbuilt):
    with jax.default_matmul_precision("BF16_BF16_BF16"):
        texts = [lowered(product, dtype)]
        with pytest.raises(ValueError, match="takes a precision of default, high or highest, got BF16_BF16_BF16"):
            lowered(product, dtype, implementation="triton")
    texts.append(lowered(product, dtype, precision=jax.lax.DotAlgorithmPreset.BF16_BF16_BF16, implementation="xla"))
    for text in texts:
        products = re.findall(r"hlo\.(?:dot_general|ragged_dot).*", text)
        assert len(products) >= 3 and all("accumulation_type = bf16" in line for line in products)


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize(
    ("dtype", "algorithm", "want"), [(np.float16, "BF16_BF16_F32", 256), (np.int32, "F32_F32_F32", 257)]
)
def test_a_dot_algorithm_alone_says_how_operands_are_rounded(product, dtype, algorithm, want):
    a, b = np.full((4, 8), 257, dtype), np.eye(8, dtype=np.float16)
    got = product(jax_hopper, a, b, precision=algorithm)
    np.testing.assert_array_equal(got[:3], want)
    np.testing.assert_array_equal(got[3], 0 if product is ragged_dot else want)


@pytest.mark.parametrize(
    ("dtype", "algorithm"), [(jnp.bfloat16, "BF16_BF16_F32"), (E4M3, "ANY_F8_ANY_F8_F32"), (np.float16, "DEFAULT")]
)
def test_the_kernels_take_the_algorithm_that_they_follow(dtype, algorithm, launched):
    call = functools.partial(jax_hopper.matmul, precision=algorithm)
    lower_for_cuda(call, *[jax.ShapeDtypeStruct((16, 16), dtype)] * 2)
    assert [launch["name"] for launch in launched] == ["hopper_matmul"]


@pytest.mark.parametrize("product", PRODUCTS)
def test_high_precision_is_never_left_at_tf32(product, launched):
    text = lowered(product, np.float32, precision="high", implementation="xla")
    assert set(re.findall(r"\b(DEFAULT|HIGH|HIGHEST)\b", text)) == {"HIGHEST"}
    lowered(product, np.float32, precision="high")
    assert [launch["PRECISION"] for launch in launched] == ["bf16x3"] * 3


def test_a_narrow_result_leaves_float32_gradients_their_accuracy():
    call = cases.matmul((24, 16), (16, 8), np.float32, activation="silu", precision="highest")
    output, pullback = jax.vjp(lambda a: call(None, a=a, preferred_element_type=jnp.bfloat16), call.arrays["a"])
    want = reference.results(call.function, call.arrays, call.options, np.ones(output.shape))["a"]
    assert np.linalg.norm(pullback(jnp.ones_like(output))[0] - want) < 2e-5 * np.linalg.norm(want)


def test_integers_keep_their_precision():
    call = functools.partial(dot_general, jax_hopper, precision="highest", preferred_element_type=np.float32)
    assert "HIGHEST" in lower_for_cuda(call, *[jax.ShapeDtypeStruct((8, 8), np.int16)] * 2).as_text()


@pytest.mark.skipif(jax.__version_info__ < (0, 12, 1), reason="this JAX has no reduction_order")
def test_a_reduction_order_goes_to_jax():
    from jax._src.reduction_order import ReductionOrder

    # Summed from the left, the first 1 is lost and the second is not.
    a, b = np.array([[2.0**24, 1, -(2.0**24), 1]], np.float32), np.ones((4, 2), np.float32)
    call = functools.partial(dot_general, jax_hopper, reduction_order=ReductionOrder.linear)
    [product] = [x for x in jax.make_jaxpr(call)(a, b).eqns if x.primitive is jax.lax.dot_general_p]
    assert product.params["reduction_order"] is ReductionOrder.linear
    if jax.__version_info__ < (0, 12, 2):  # Later versions trace this order but cannot run it.
        np.testing.assert_array_equal(call(a, b), 1)
    with pytest.raises(ValueError, match="the kernels take no reduction_order"):
        call(a, b, implementation="triton")


@pytest.mark.parametrize("sizes", [[1, 2**32], [1, 2**31], [1, 2**63 - 1]])
def test_int64_group_sizes_do_not_wrap(sizes):
    rhs = jnp.stack([jnp.eye(8, dtype=jnp.bfloat16) * factor for factor in (2, 3)])
    got = jax_hopper.ragged_dot(jnp.ones((4, 8), jnp.bfloat16), rhs, np.array(sizes, np.int64))
    np.testing.assert_array_equal(got[:, 0], [2, 3, 3, 3])


def test_a_default_algorithm_for_float32_leaves_narrow_operands_on_the_kernels(unbuilt):
    with jax.default_matmul_precision("TF32_TF32_F32"):
        assert "triton_kernel_call.hopper_matmul" in lowered(gated, jnp.bfloat16)
