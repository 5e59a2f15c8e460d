"""The recipe for Equinox, with its own `MultiheadAttention` as the yardstick."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.libraries import recipes

eqx = pytest.importorskip("equinox")

X, MEMORY = recipes.normal(2, 12, 32), recipes.normal(2, 16, 32, seed=1)
OPTIONS = {
    "shared mask": {"mask": recipes.mask(12, 16), "inference": True},
    "mask for each head": {"mask": recipes.mask(2, 12, 16), "inference": True},
    "process_heads": {"process_heads": lambda q, k, v: (2 * q, k[::-1], v + 1), "inference": True},
}


@pytest.fixture
def apply_recipe(monkeypatch):
    monkeypatch.setattr(eqx.nn._attention, "dot_product_attention", eqx.nn._attention.dot_product_attention)
    return lambda: recipes.run("Equinox")


def attention(seed=0, **settings):
    return eqx.nn.MultiheadAttention(2, 32, vo_size=8, dropout_p=0.25, key=jax.random.key(seed), **settings)


def batched(layer, dtype=jnp.float32, **options):
    """A function of the layer's arrays and two batches, and those arguments."""
    arrays, rest = eqx.partition(layer, eqx.is_array)

    def function(arrays, x, memory):
        return jax.vmap(lambda x, memory: eqx.combine(arrays, rest)(x, memory, memory, **options))(x, memory)

    return function, arrays, X.astype(dtype), MEMORY.astype(dtype)


@pytest.mark.parametrize("name", OPTIONS)
def test_outputs_and_gradients_are_those_of_the_stock_layer(name, apply_recipe):
    call = batched(attention(), **OPTIONS[name])
    want = recipes.with_gradients(*call)
    apply_recipe()
    recipes.assert_close(recipes.with_gradients(*call), want)


def test_loaded_layer_in_inference_mode_gives_the_stock_result(apply_recipe, tmp_path):
    want = recipes.with_gradients(*batched(attention(), inference=True))
    eqx.tree_serialise_leaves(tmp_path / "layer.eqx", attention())
    apply_recipe()
    loaded = eqx.nn.inference_mode(eqx.tree_deserialise_leaves(tmp_path / "layer.eqx", attention(seed=1)))
    recipes.assert_close(recipes.with_gradients(*batched(loaded)), want)


@pytest.mark.parametrize("options", [*OPTIONS.values(), {"key": np.uint32([0, 1])}], ids=[*OPTIONS, "dropout"])
def test_all_heads_of_a_batch_lower_to_one_call_of_our_kernels(options, apply_recipe, unbuilt):
    apply_recipe()
    recipes.assert_lowers_to_kernels(*batched(attention(dtype=jnp.bfloat16), jnp.bfloat16, **options))


@pytest.mark.parametrize(("is_set", "passed"), [(False, None), (True, False)])
def test_dropout_has_the_layers_rate_and_a_pattern_for_each_head(is_set, passed, apply_recipe):
    apply_recipe()
    layer = eqx.nn.MultiheadAttention(2, 32, dropout_p=0.25, inference=is_set, key=jax.random.key(0))
    layer = eqx.tree_at(lambda layer: layer.output_proj.weight, layer, jnp.eye(32))

    def weights(key):
        def revealing(q, k, v):
            return 0 * q, k, jnp.broadcast_to(16 * jnp.eye(16)[:, None], v.shape)

        output = layer(X[0], MEMORY[0], MEMORY[0], key=key, inference=passed, process_heads=revealing)
        return output.reshape(12, 2, 16).swapaxes(0, 1)

    recipes.assert_drops(jax.jit(jax.vmap(weights))(jax.random.split(jax.random.key(1))), 0.25)


def test_dropout_without_a_key_raises(apply_recipe):
    apply_recipe()
    with pytest.raises(ValueError, match="dropout_rng"):
        jax.eval_shape(*batched(attention()))
