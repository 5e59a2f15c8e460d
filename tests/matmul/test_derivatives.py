"""Forward mode and second derivatives, which are more products."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jax_hopper
from tests import derivatives, machine
from tests.accuracy import gradients
from tests.derivatives import linearized, penalty, tangent
from tests.machine import ROUTES, thorough
from tests.matmul import judge
from tests.matmul.cases import CASES
from tests.matmul.test_transforms import assert_as_xla, experts, gate, layer, operands

QUICK = ("scalar_scales", "bias_for_each_element", "broadcast_batches", "gated_experts", "ragged_more_groups_than_rows")


@pytest.mark.parametrize("implementation", [None, *machine.KERNELS])
@pytest.mark.parametrize("name", [name if name in QUICK else thorough(name) for name in CASES])
def test_they_match_the_differences_of_the_reference(name, implementation):
    call = CASES[name]()
    judge.check_derivatives(call, "portable" if implementation and not call.suits_hopper else implementation)


def general(implementation, x, w, _):
    return jax_hopper.dot_general(w, x, (((0,), (1,)), ((), ())), implementation=implementation)


@pytest.mark.parametrize("implementation", [None, pytest.param("portable", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("product", [layer, gate, experts, general])
def test_jax_finds_them_right_to_second_order(product, implementation):
    arrays = tuple(x.astype(np.float32) for x in operands())
    with jax.default_matmul_precision("highest"):
        check_grads(jax.jit(functools.partial(product, implementation)), arrays, 2, eps=3e-3)


def _layers(product):
    def layers(x, *weights):
        policy = jax_hopper.checkpoint_policies.kernels_saveable
        step = jax.checkpoint(lambda x, _: (x + product(x, *weights) / 4, None), policy=policy)
        return jax.lax.scan(step, x, length=2)[0]

    return layers


def _mapped(product):
    return lambda x, *weights: jax.vmap(product, (0, None, None))(jnp.stack([x, x[::-1] / 2]), *weights)


PROGRAMS = {
    "tangent of layers": lambda product: tangent(_layers(product)),
    "penalty on layers": lambda product: penalty(_layers(product)),
    "linearize": linearized,
    "penalty on vmap": lambda product: penalty(_mapped(product)),
    "vmap of penalty": lambda product: _mapped(penalty(product)),
    "gradient of vmap of tangent": lambda product: gradients(lambda *x: _mapped(tangent(product))(*x)[1]),
    "hessian": lambda product: jax.hessian(lambda *x: product(*x)[0].sum(), 2),
}


@pytest.mark.parametrize("implementation", ROUTES)
@pytest.mark.parametrize(("name", "product"), [x for name in PROGRAMS for x in ((name, layer), thorough(name, gate))])
def test_they_compose_with_other_transforms(name, product, implementation):
    arrays = (x.astype(np.float16 if implementation else np.float32) / 4 for x in operands())
    with derivatives.refusal_by_old_jax(name):
        assert_as_xla(lambda product, *x: PROGRAMS[name](product)(*x), product, implementation, *arrays)


@pytest.mark.parametrize("name", ["plain", "silu", "gated", "ragged_empty_and_unaligned", "general_heads"])
def test_each_of_their_products_takes_the_hopper_kernel(name, unbuilt):
    call = CASES[name]()

    def program(primals):
        function = lambda x: {"output": call(None, **x)}  # noqa: E731
        return derivatives.in_every_mode(function, primals, primals, function(primals))

    assert {x.kernel for x in jax_hopper.explain(program, call.arrays)} == {"hopper"}


@pytest.mark.parametrize(("product", "products"), [(layer, 1), (experts, 1), (gate, 2)])
def test_tangent_of_the_input_takes_one_product_for_each_weight(product, products, unbuilt):
    x, *weights = operands()
    records = jax_hopper.explain(tangent(lambda x: product(None, x, *weights)), x)
    assert [x.op.endswith(" tangent") for x in records] == [False] + [True] * products
