"""The recipes for Keras 3, with its own layers as the yardstick."""

import jax.numpy as jnp
import numpy as np
import pytest

import jax_hopper
from tests.libraries import recipes
from tests.machine import thorough

X = recipes.normal(2, 16, 32)
REAL = np.arange(16) < np.array([[16], [9]])
# For each case, the layer's settings and the call's options.
CASES = {
    "causal": ({}, {"use_causal_mask": True}),
    "masks": ({}, {"attention_mask": recipes.mask(2, 16, 16), "value_mask": REAL, "use_causal_mask": True}),
    "window": ({"sliding_window": 4}, {"attention_mask": np.ones((2, 16, 16), np.int32)}),
}


@pytest.fixture(scope="module")
def keras(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERAS_BACKEND", "jax")
        patch.setenv("KERAS_HOME", str(tmp_path_factory.mktemp("keras")))
        return pytest.importorskip("keras")


@pytest.fixture(scope="module")
def HopperAttention(keras):
    return recipes.run("Keras 3", 1)["HopperAttention"]


def built(layer, x=X):
    layer.build(x.shape, x.shape)
    layer.set_weights([0.2 * recipes.normal(*w.shape, seed=seed) for seed, w in enumerate(layer.weights)])
    return layer


def stock(keras, kind, **settings):
    sizes = {"MultiHeadAttention": (2, 16), "GroupQueryAttention": (16, 2, 1)}[kind]
    return built(getattr(keras.layers, kind)(*sizes, **settings))


def stateless(layer, x=X, **options):
    """A function of the layer's weights and its input, and those arguments."""
    state, weights = ([v.value for v in group] for group in (layer.non_trainable_variables, layer.trainable_variables))
    return lambda weights, x: layer.stateless_call(weights, state, x, x, **options)[0], weights, x


cases = pytest.mark.parametrize(
    ("kind", "name"),
    [
        *(("MultiHeadAttention", name) for name in ("causal", "masks")),
        ("GroupQueryAttention", "window"),
        thorough("MultiHeadAttention", "window"),
        *(thorough("GroupQueryAttention", name) for name in ("causal", "masks")),
    ],
)


@cases
def test_outputs_and_gradients_are_those_of_the_stock_layer(keras, kind, name, monkeypatch, caplog):
    settings, options = CASES[name]
    call = stateless(stock(keras, kind, **settings), **options)
    want = recipes.with_gradients(*call)
    recipes.replace_jax_nn(monkeypatch)
    recipes.assert_close(recipes.with_gradients(*call), want)
    # Keras would log an error of ours, and compute the same result itself.
    assert not caplog.records


@cases
def test_mixed_precision_lowers_to_our_kernels(keras, kind, name, monkeypatch, unbuilt):
    settings, options = CASES[name]
    recipes.replace_jax_nn(monkeypatch)
    recipes.assert_lowers_to_kernels(*stateless(stock(keras, kind, dtype="mixed_bfloat16", **settings), **options))


def test_kernels_are_taken_where_keras_would_choose_cudnn(keras, monkeypatch, offline):
    monkeypatch.setattr("keras.src.backend.jax.ops.nn._can_use_flash_attention", lambda *_, **__: True)
    recipes.replace_jax_nn(monkeypatch)
    assert recipes.kernels(*stateless(stock(keras, "MultiHeadAttention", dtype="mixed_float16"))) == recipes.ON_KERNELS


def test_example_takes_the_hopper_kernel(keras, monkeypatch, offline):
    recipes.replace_jax_nn(monkeypatch)
    assert [x.kernel for x in jax_hopper.explain(lambda: recipes.run("Keras 3")["y"])] == ["hopper"]


def test_loaded_model_with_padding_differs_only_at_the_padding(keras, monkeypatch, tmp_path):
    inputs = keras.Input((16, 32))
    masked = keras.layers.Masking()(inputs)
    model = keras.Model(inputs, stock(keras, "MultiHeadAttention")(masked, masked))
    model.save(tmp_path / "model.keras")
    x = X * REAL[..., None]
    want = model.predict_on_batch(x)
    recipes.replace_jax_nn(monkeypatch)
    got = keras.saving.load_model(tmp_path / "model.keras").predict_on_batch(x)
    recipes.assert_close(got[REAL], want[REAL])
    # Zeros leave only the output projection's bias.
    recipes.assert_close(got[~REAL], np.tile(model.get_weights()[-1], (7, 1)))


@pytest.mark.parametrize("kind", ["MultiHeadAttention", "GroupQueryAttention"])
@pytest.mark.parametrize(("settings", "options"), [({"dropout": 0.1}, {}), ({}, {"return_attention_scores": True})])
def test_dropout_and_scores_stay_with_keras(keras, kind, settings, options, monkeypatch):
    recipes.replace_jax_nn(monkeypatch)
    assert recipes.kernels(*stateless(stock(keras, kind, **settings), **options)) == []


@pytest.mark.parametrize(
    ("x", "options"),
    [
        (X, {"use_causal_mask": True}),
        (X, {"attention_mask": recipes.mask(2, 16, 16), "query_mask": REAL}),
        (X, {"return_attention_scores": True, "use_causal_mask": True}),
        (X.reshape(2, 4, 4, 32), {}),
    ],
    ids=["causal", "masks", "scores", "image"],
)
def test_subclass_in_inference_is_the_stock_layer(keras, HopperAttention, x, options):
    layers = (built(Layer(2, 16, dropout=0.25), x) for Layer in (HopperAttention, keras.layers.MultiHeadAttention))
    recipes.assert_close(*(recipes.with_gradients(*stateless(layer, x, **options)) for layer in layers))


def test_subclass_lowers_to_our_kernels_with_dropout(HopperAttention, unbuilt):
    layer = built(HopperAttention(2, 16, dropout=0.25, dtype="mixed_bfloat16"))
    recipes.assert_lowers_to_kernels(*stateless(layer, training=True, use_causal_mask=True))


def test_subclass_drops_other_weights_in_each_step(HopperAttention):
    layer = built(HopperAttention(2, 16, dropout=0.25, seed=0))
    zeros, revealing = jnp.zeros((2, 16, 2, 16)), jnp.broadcast_to(16 * jnp.eye(16)[:, None], (2, 16, 2, 16))
    first, second = (layer._compute_attention(zeros, zeros, revealing, training=True)[0] for _ in range(2))
    recipes.assert_drops(first.swapaxes(1, 2), 0.25)
    assert (first != second).any()


def test_model_with_the_subclass_trains_and_is_saved_and_loaded(keras, HopperAttention, tmp_path):
    inputs = keras.Input((16, 32))
    model = keras.Model(inputs, built(HopperAttention(2, 16, dropout=0.25, seed=0))(inputs, inputs))
    model.compile(keras.optimizers.SGD(0.5), "mse")
    losses = model.fit(X, 0 * X, epochs=5, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 2
    model.save(tmp_path / "model.keras")
    assert type(keras.saving.load_model(tmp_path / "model.keras").layers[-1]) is HopperAttention
