"""The products under JAX's transforms and settings. Plain JAX, which needs no rules of ours, is the yardstick."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_hopper
from tests.accuracy import assert_close, gradients
from tests.machine import ROUTES
from tests.matmul import cases, judge
from tests.matmul.judge import normal
from tests.programs import equations

SIZES = np.array([9, 0, 13], np.int32)


def layer(implementation, x, w, bias):
    return jax_hopper.matmul(x, w, bias, activation="gelu", implementation=implementation)


def from_the_left(implementation, x, w, _):
    """As Equinox has it: a weight times one vector."""
    return jax_hopper.matmul(w, x[0], implementation=implementation)


def gate(implementation, x, w, _):
    return jax_hopper.gated_matmul(x, w, w[::-1], implementation=implementation)


def experts(implementation, x, w, _, sizes=SIZES):
    return jax_hopper.ragged_dot(x, jnp.stack([w, -w, w[::-1]]), sizes, implementation=implementation)


def operands(*batch):
    return normal((*batch, 24, 16)), normal((*batch, 16, 16), spread=0.25), normal((*batch, 16))


def assert_as_xla(program, product, implementation, *arrays):
    bound = (functools.partial(program, functools.partial(product, name)) for name in (implementation, "xla"))
    assert_close(*(jax.jit(function)(*arrays) for function in bound))


@pytest.mark.parametrize("implementation", ROUTES)
@pytest.mark.parametrize("product", [layer, gate, experts])
def test_gradient_of_a_scanned_checkpointed_layer(product, implementation):
    def program(product, *arrays):
        def layers(x, *weights):
            return jax.lax.scan(jax.checkpoint(lambda x, own: (x + product(x, *own), None)), x, weights)[0]

        return gradients(layers)(*arrays)

    assert_as_xla(program, product, implementation, operands()[0], *operands(2)[1:])


@pytest.mark.parametrize("implementation", ROUTES)
@pytest.mark.parametrize(
    ("product", "in_axes"),
    [
        (layer, (0, None, None)),
        (layer, (None, 0, 0)),
        (layer, (None, None, 0)),
        (from_the_left, (0, None, None)),
        (gate, (None, 0, 0)),
        (gate, (0, 0, 0)),
        (gate, (0, None, None)),
    ],
)
def test_vmap_inside_and_outside_grad(product, in_axes, implementation):
    def program(product, *arrays):
        return jax.vmap(gradients(product), in_axes)(*arrays), gradients(jax.vmap(product, in_axes))(*arrays)

    arrays = (x[0] if axis is None else x for x, axis in zip(operands(3), in_axes, strict=True))
    assert_as_xla(program, product, implementation, *arrays)


@pytest.mark.parametrize("implementation", ROUTES)
@pytest.mark.parametrize("in_axes", [(0, 0, 0), (0, None, None), (None, None, 0)])
def test_vmap_of_a_ragged_product_is_as_a_loop(in_axes, implementation):
    def one(implementation, x, w, sizes):
        return gradients(lambda x, w: experts(implementation, x, w, None, sizes))(x, w)

    def all_at_once(x, w):
        return jax.vmap(lambda x, w, sizes: experts(implementation, x, w, None, sizes), in_axes)(x, w, given[2])

    whole = (*operands(2)[:2], np.stack([SIZES, SIZES[::-1] + 1]))
    given = [x[0] if axis is None else x for x, axis in zip(whole, in_axes, strict=True)]
    got = jax.jit(jax.vmap(functools.partial(one, implementation), in_axes))(*given)
    for index in range(2):
        own = (x if axis is None else x[index] for x, axis in zip(given, in_axes, strict=True))
        assert_close([x[index] for x in got], jax.jit(functools.partial(one, "xla"))(*own))
    summed = tuple(x.sum(0) if axis is None else x for x, axis in zip(got, in_axes, strict=False))
    assert_close(jax.jit(gradients(all_at_once))(*given[:2]), summed)


@pytest.mark.parametrize("implementation", ROUTES)
def test_ragged_product_under_two_vmaps(implementation):
    x, w, _ = operands(2, 3)
    got = jax.jit(jax.vmap(jax.vmap(lambda x: experts(implementation, x, w[0, 0], None))))(x)
    assert_close(got[1, 2], experts("xla", x[1, 2], w[0, 0], None))


def test_gradient_of_a_vmap_makes_no_copy_of_a_shared_weight_for_each_example():
    mapped = jax.vmap(jax.jit(functools.partial(layer, None)), (0, None, None))
    program = jax.make_jaxpr(gradients(mapped))(operands(3)[0], *operands()[1:]).jaxpr
    assert (3, 16, 16) not in [x.aval.shape for equation in equations(program) for x in equation.outvars]


@pytest.mark.parametrize("implementation", ROUTES)
def test_jacrev(implementation):
    def program(product, *arrays):
        return jax.jacrev(lambda *arrays: product(*arrays)[:3, 0], (0, 1, 2))(*arrays)

    assert_as_xla(program, layer, implementation, *operands())


@pytest.mark.parametrize("implementation", ROUTES)
def test_eager_calls_and_debug_nans(implementation):
    with jax.debug_nans(True):
        assert_close(*(gradients(functools.partial(experts, name))(*operands()) for name in (implementation, "xla")))


@pytest.mark.parametrize("implementation", ["xla", *ROUTES])
@pytest.mark.parametrize("name", ["row_and_column_scales", "ragged_empty_and_unaligned"])
def test_x64_and_strict_promotion_change_nothing(name, implementation):
    def run():
        results, arguments = judge.function(cases.CASES[name](), implementation)
        return jax.device_get(jax.jit(results)(*arguments))

    want = run()
    with jax.enable_x64(True), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        got = run()
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), got, want)
