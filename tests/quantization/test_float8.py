"""Products that quantise their own operands, for training."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_hopper
from jax_hopper import float8
from tests import accuracy, machine
from tests.layers import cases as layers
from tests.matmul.judge import normal
from tests.quantization.cases import BF16, E4M3, F16, F32, ExpertsInFloat8, relative_error

LINEAR = ((2,), (0,)), ((), ())


def rounded(x, block):
    """To float8, on a scale for each whole block. That of a square one is a power of two."""
    x = np.asarray(x, F32)
    blocked = x.reshape([n for size, own in zip(x.shape, block, strict=True) for n in (size // own, own)])
    scales = np.abs(blocked).max(tuple(range(1, blocked.ndim, 2)), keepdims=True) / F32(256)
    if block == (128, 128):
        scales = np.exp2(np.ceil(np.log2(scales)))
    return ((blocked / scales).astype(E4M3).astype(np.float64) * scales).reshape(x.shape)


def with_gradients(product, x, w, cotangent):
    output, pullback = jax.vjp(product, x, w)
    return output, *pullback(cotangent)


@pytest.mark.parametrize("implementation", [machine.thorough("xla"), None, machine.HOPPER])
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_all_three_products_follow_the_recipe(dtype, implementation):
    """A few features and one token are outliers. Without a kernel, both operands are rounded to bfloat16 too."""
    x, w, cotangent = normal((2, 128, 256), dtype), normal((256, 384), dtype, 1, 0.02), normal((2, 128, 384), dtype, 2)
    x[..., 5::61] *= 100
    x[1, 7] *= 20
    product = functools.partial(float8.dot_general, dimension_numbers=LINEAR, implementation=implementation)
    by_row, by_token, square = (1, 1, 128), (1, 128, 1), rounded(w, (128, 128))
    want = (
        rounded(x, by_row) @ square,
        rounded(cotangent, by_row) @ square.T,
        np.einsum("btk,btn->kn", rounded(x, by_token), rounded(cotangent, by_token)),
    )
    wide = [array.astype(np.float64) for array in (x, w, cotangent)]
    exact = wide[0] @ wide[1], wide[2] @ wide[1].T, np.einsum("btk,btn->kn", wide[0], wide[2])
    for got, own, true in zip(
        jax.jit(functools.partial(with_gradients, product))(x, w, cotangent), want, exact, strict=True
    ):
        assert got.dtype == dtype and relative_error(got, own) < 3 * 2**-9 and relative_error(got, true) < 0.05


@pytest.mark.parametrize("implementation", machine.ROUTES)
def test_a_weight_keeps_its_rounding_as_the_largest_drifts(implementation):
    product = jax.jit(functools.partial(float8.dot_general, dimension_numbers=LINEAR, implementation=implementation))
    identity, w = np.eye(128, dtype=BF16)[None], normal((128, 128))
    before, after = w.copy(), w.copy()
    before[0, 0], after[0, 0] = 6, 7
    np.testing.assert_array_equal(*(np.asarray(product(identity, own), F32)[0, 1:] for own in (before, after)))


@pytest.mark.parametrize("implementation", machine.ROUTES)
def test_the_largest_weights_stay_finite(implementation):
    x, w = np.eye(128, dtype=BF16)[None] * BF16(2**-10), np.full((128, 128), jnp.finfo(BF16).max)
    got = jax.jit(functools.partial(float8.dot_general, dimension_numbers=LINEAR, implementation=implementation))(x, w)
    np.testing.assert_array_equal(np.asarray(got[0], F32), w.astype(F32) * 2**-10)


@pytest.mark.parametrize("implementation", machine.ROUTES)
@pytest.mark.parametrize(
    ("left", "right", "numbers"),
    [
        ((2, 64, 4, 64), (4, 64, 128), (((2, 3), (0, 1)), ((), ()))),
        ((3, 128, 256), (128, 3, 256), (((2,), (2,)), ((0,), (1,)))),
        ((33, 200), (200, 7), (((1,), (0,)), ((), ()))),
    ],
)
def test_any_contraction_has_every_derivative_near_the_true_one(left, right, numbers, implementation):
    def derivatives(product, x, w):
        def total(x, w):
            return (product(x, w, numbers).astype(F32) ** 2).sum() / 2

        both = functools.partial(product, dimension_numbers=numbers)
        mapped = jax.grad(lambda w: jax.vmap(jax.checkpoint(total), (0, None))(jnp.stack([x, x]), w).sum())(w)
        return jax.jvp(both, [x, w], [x, w]), jax.jvp(jax.grad(total, (0, 1)), [x, w], [x, w]), mapped

    ours = functools.partial(float8.dot_general, implementation=implementation and "triton")
    x, w = normal(left), normal(right, seed=1, spread=0.1)
    got = jax.jit(functools.partial(derivatives, ours))(x, w)
    with jax.default_device(jax.devices("cpu")[0]):
        want = jax.jit(functools.partial(derivatives, jax.lax.dot_general))(x.astype(F32), w.astype(F32))
    errors = jax.tree.leaves(jax.tree.map(lambda got, want: relative_error(got, np.asarray(want)), got, want))
    assert all(error < 0.07 for error in errors), errors


@pytest.mark.parametrize("implementation", machine.ROUTES)
@pytest.mark.parametrize("transposed", [False, True])
def test_each_group_is_a_product_of_its_own(transposed, implementation):
    """One group holds a NaN, and so do the rows past the last. Another is tiny beside its neighbours."""
    sizes, x, cotangent = np.array([0, 3, 129, 0, 70, 9]), normal((260, 200)), normal((260, 264), seed=2)
    w, stops = normal((6, 200, 264), seed=1), np.cumsum(sizes)
    x[1], x[211:], cotangent[211:], x[132:202] = np.nan, np.nan, np.nan, x[132:202] * BF16(2**-30)

    def ragged(x, w):
        options = {"transpose_rhs": transposed, "implementation": implementation}
        return float8.ragged_dot(x, w.mT if transposed else w, sizes, **options)

    output, x_grad, w_grad = jax.device_get(jax.jit(functools.partial(with_gradients, ragged))(x, w, cotangent))
    assert np.isnan(output[1]).all() and np.isnan(w_grad[1]).all()
    assert not (output[211:].any() or x_grad[211:].any() or w_grad[[0, 3]].any())
    dense = functools.partial(float8.dot_general, dimension_numbers=(((1,), (0,)), ((), ())), implementation="xla")
    for group in (2, 4, 5):
        rows = slice(stops[group - 1], stops[group])
        want = jax.jit(functools.partial(with_gradients, dense))(x[rows], w[group], cotangent[rows])
        for got, own in zip((output[rows], x_grad[rows], w_grad[group]), want, strict=True):
            assert relative_error(got, np.asarray(own, np.float64)) < 4 * 2**-9


@pytest.mark.parametrize("implementation", machine.ROUTES)
@pytest.mark.parametrize(("shape", "axis"), [((3, 128, 8), 0), ((3, 64, 128), 1)])
def test_no_block_spans_the_weights_of_two_models(shape, axis, implementation):
    def results(w):
        product = functools.partial(
            float8.dot_general, dimension_numbers=(((1,), (axis,)), ((), ())), implementation=implementation
        )
        return with_gradients(product, normal((16, 128)), w, normal((16, shape[2 - axis])))

    w = normal(shape)
    w[0, 0, 0] = np.nan
    accuracy.assert_close([x[1] for x in jax.jit(jax.vmap(results))(w)], [*jax.jit(results)(w[1])])


def test_mapped_group_sizes_are_as_a_loop():
    sizes, arrays = np.array([[3, 130], [140, 0]]), (normal((150, 16)), normal((2, 16, 24)), normal((150, 24)))

    def results(sizes):
        return with_gradients(functools.partial(float8.ragged_dot, group_sizes=sizes), *arrays)

    accuracy.assert_close(jax.jit(jax.vmap(results))(sizes), jax.jit(lambda x: jax.lax.map(results, x))(sizes))


@pytest.mark.parametrize("implementation", [None, machine.HOPPER])
@pytest.mark.parametrize("options", [{}, {"packed": True, "transpose_w": True, "biases": layers.BIASES}])
def test_experts(options, implementation):
    ExpertsInFloat8.of((300,), 2, 4, 256, 136, **options).check(implementation)


def test_three_products_run_on_float8_tensor_cores(unbuilt):
    product = accuracy.gradients(functools.partial(float8.dot_general, dimension_numbers=LINEAR))
    records = jax_hopper.explain(product, normal((2, 128, 256)), normal((256, 384)))
    assert [(x.kernel, len(x.config.scale_words)) for x in records] == [("hopper", 2)] * 3


@pytest.mark.parametrize("style", ["Auto", "Explicit"])
def test_sharded_tokens_and_columns_change_little(style):
    mesh = jax.make_mesh(
        (2, 2), ("data", "model"), (getattr(jax.sharding.AxisType, style),) * 2, devices=jax.devices("cpu")[:4]
    )
    arrays = normal((2, 128, 128)), normal((128, 256), seed=1), normal((2, 128, 256), seed=2)
    program = jax.jit(
        functools.partial(with_gradients, functools.partial(float8.dot_general, dimension_numbers=LINEAR))
    )
    with jax.default_device(jax.devices("cpu")[0]):
        want = jax.device_get(program(*arrays))
    with jax.set_mesh(mesh):
        sharded = jax.device_put(arrays, (P("data"), P(None, "model"), P("data", None, "model")))
        accuracy.assert_close(program(*sharded), want)
        assert "all-gather" not in program.lower(*sharded).compile().as_text()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"rhs": np.ones((8, 8), F32)}, TypeError, "rhs must be bfloat16 or float16, got float32"),
        ({"precision": "BF16_BF16_F32"}, ValueError, "takes no dot algorithm"),
        ({"preferred_element_type": np.int32}, TypeError, "must be bfloat16, float16 or float32"),
    ],
)
def test_bad_argument_says_why(changes, error, message):
    with pytest.raises(error, match=message):
        float8.dot_general(**{"lhs": normal((2, 4, 8)), "rhs": normal((8, 8)), "dimension_numbers": LINEAR} | changes)
