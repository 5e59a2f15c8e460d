"""The recipes for a model that calls cuDNN. JAX's XLA form stands in for cuDNN, which needs a GPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_hopper
from tests.libraries import recipes

HEADING = "A model that calls cuDNN"
QKV = recipes.normal(2, 16, 4, 8), recipes.normal(2, 16, 2, 8, seed=1), recipes.normal(2, 16, 2, 8, seed=2)
OPTIONS = {
    "causal window": {"is_causal": True, "local_window_size": (5, 0), "scale": 0.3},
    "mask and bias": {"mask": recipes.mask(2, 1, 16, 16), "bias": recipes.normal(1, 4, 16, 16)},
    "lengths": {"query_seq_lengths": np.int32([16, 9]), "key_value_seq_lengths": np.int32([7, 16])},
}


def model(query, key, value, implementation="cudnn", **options):
    return jax.nn.dot_product_attention(query, key, value, implementation=implementation, **options)


def test_edited_call_gives_jaxs_result_on_the_hopper_kernel(offline):
    assert [x.kernel for x in jax_hopper.explain(lambda: recipes.run(HEADING)["out"])] == ["hopper"]
    names = recipes.run(HEADING)
    recipes.assert_close(names["out"], model(names["q"], names["k"], names["v"], "xla", is_causal=True), 2**-7)


@pytest.mark.parametrize("name", OPTIONS)
def test_replaced_function_gives_jaxs_outputs_and_gradients(name, monkeypatch):
    want = recipes.with_gradients(functools.partial(model, implementation="xla", **OPTIONS[name]), *QKV)
    recipes.replace_jax_nn(monkeypatch)
    recipes.assert_close(recipes.with_gradients(functools.partial(model, **OPTIONS[name]), *QKV), want)


@pytest.mark.parametrize("name", OPTIONS)
def test_replaced_function_lowers_to_our_kernels(name, monkeypatch, unbuilt):
    recipes.replace_jax_nn(monkeypatch)
    recipes.assert_lowers_to_kernels(functools.partial(model, **OPTIONS[name]), *(x.astype(jnp.bfloat16) for x in QKV))


def test_lone_causal_query_stays_where_jax_places_it(monkeypatch):
    lone = functools.partial(model, QKV[0][:, :1], *QKV[1:], is_causal=True, return_residual=True)
    want = jax.jit(functools.partial(lone, "xla"))()
    recipes.replace_jax_nn(monkeypatch)
    recipes.assert_close(jax.jit(lone)(), want)
