"""`dot_general` inside Flax's layers and `jnp.einsum`."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import jax_hopper
from tests.accuracy import assert_close, gradients
from tests.machine import ROUTES, import_nnx
from tests.matmul.judge import normal

X = normal((2, 24, 4, 16))


def linen(kind, **options):
    def apply(hook, params, x):
        return kind(dtype=jnp.bfloat16, dot_general=hook, **options).apply(params, x)

    return apply, jax.jit(kind(**options).init)(jax.random.key(0), X)


def nnx_linear():
    nnx = import_nnx()

    def make(hook):
        return nnx.split(nnx.Linear(16, 40, dtype=jnp.bfloat16, dot_general=hook, rngs=nnx.Rngs(0)))

    return lambda hook, state, x: nnx.merge(make(hook)[0], state)(x), make(jax.lax.dot_general)[1]


def einsum(subscripts, shape):
    return lambda hook, other, x: jnp.einsum(subscripts, x, other, _dot_general=hook), normal(shape, seed=1)


LAYERS = {
    "Dense": lambda: linen(nn.Dense, features=40),
    "DenseGeneral": lambda: linen(nn.DenseGeneral, features=(3, 8), axis=(-2, -1)),
    "DenseGeneral with batch": lambda: linen(nn.DenseGeneral, features=8, batch_dims=(0,)),
    "nnx.Linear": nnx_linear,
    "einsum of scores": lambda: einsum("bthd,bshd->bhts", (2, 40, 4, 16)),
    "einsum of a projection": lambda: einsum("bthd,hdf->btf", (4, 16, 40)),
}


@pytest.mark.parametrize("implementation", ROUTES)
@pytest.mark.parametrize("name", LAYERS)
def test_layer_and_its_gradients_are_as_with_jaxs_own_product(name, implementation):
    apply, params = LAYERS[name]()

    def program(hook):
        bound = functools.partial(apply, hook)
        return jax.jit(lambda *arrays: (bound(*arrays), gradients(bound)(*arrays)))

    ours = program(functools.partial(jax_hopper.dot_general, implementation=implementation))
    assert_close(ours(params, X), program(jax.lax.dot_general)(params, X))
    traced = str(ours.trace(params, X).jaxpr)
    assert "jax_hopper_matmul" in traced and " dot_general[" not in traced
