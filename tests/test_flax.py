"""Against the real modules of linen and nnx, with Flax's own attention as the yardstick."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_hopper
from jax_hopper.flax import attention_fn
from tests.machine import KERNELS_ON_GPU, import_nnx

X = np.random.default_rng(0).standard_normal((2, 12, 32), np.float32)
CAUSAL = nn.make_causal_mask(X[..., 0])
WINDOW = CAUSAL * (1 - np.tri(12, k=-4, dtype=np.float32))


@pytest.fixture(autouse=True)
def exact_products():
    with jax.default_matmul_precision("highest"):
        yield


class Linen:
    own = staticmethod(nn.dot_product_attention)

    def __init__(self, function, **settings):
        self.module = nn.MultiHeadDotProductAttention(4, attention_fn=function, **settings)
        self.params = nn.MultiHeadDotProductAttention(4).init(jax.random.key(0), X)["params"]

    def __call__(self, x, seed=1, **options):
        return self.module.apply({"params": self.params}, x, rngs={"dropout": jax.random.key(seed)}, **options)

    def sown(self, x, **options):
        return self(x, sow_weights=True, mutable="intermediates", **options)[1]["intermediates"]["attention_weights"][0]

    def decode(self, x):
        module = self.module.clone(decode=True)
        cache = nn.MultiHeadDotProductAttention(4, dtype=x.dtype, decode=True).init(jax.random.key(0), x)["cache"]
        for position in range(x.shape[1]):
            y, changed = module.apply({"params": self.params, "cache": cache}, x[:, position, None], mutable="cache")
            cache = changed["cache"]
            yield y


class NNX:
    @staticmethod
    def own(*arrays, **options):
        return import_nnx().dot_product_attention(*arrays, **options)

    def __init__(self, function, **settings):
        self.nnx = nnx = import_nnx()
        self.module = nnx.MultiHeadAttention(4, 32, attention_fn=function, decode=False, rngs=nnx.Rngs(0), **settings)

    def __call__(self, x, seed=1, **options):
        return self.module(x, rngs=self.nnx.Rngs(seed), **options)

    def sown(self, x, **options):
        self(x, sow_weights=True, **options)
        return jax.tree.leaves(self.nnx.state(self.module, self.nnx.Intermediate))[0]

    def decode(self, x):
        self.module.init_cache(x.shape, x.dtype)
        return (self.module(x[:, position, None], decode=True) for position in range(x.shape[1]))


both = pytest.mark.parametrize("Layer", [Linen, NNX])
plain_and_bound = pytest.mark.parametrize("function", [jax_hopper.attention, attention_fn()], ids=["plain", "bound"])


def assert_close(got, want):
    np.testing.assert_allclose(got, want, atol=2e-5, strict=True)


@both
@plain_and_bound
def test_mask_reaches_outputs_and_gradients(Layer, function):
    def with_gradient(layer):
        return layer(X, mask=CAUSAL), jax.grad(lambda x: (layer(x, mask=CAUSAL) ** 2).sum())(X)

    for got, want in zip(with_gradient(Layer(function)), with_gradient(Layer(Layer.own)), strict=True):
        assert_close(got, want)


@both
def test_bound_is_causal_survives_the_modules_own_default(Layer):
    assert_close(Layer(attention_fn(is_causal=True))(X), Layer(Layer.own)(X, mask=CAUSAL))


def test_nnx_is_causal_and_grouped_heads():
    got, want = (NNX(function, num_kv_heads=2)(X, is_causal=True) for function in (jax_hopper.attention, NNX.own))
    assert_close(got, want)


@both
def test_bound_mask_holds_beside_the_modules(Layer):
    near = 1 - np.tri(12, k=-4)
    assert_close(Layer(attention_fn(mask=near))(X, mask=CAUSAL), Layer(Layer.own)(X, mask=WINDOW))


ADDITIVE = np.where(CAUSAL, 0, -np.inf)


@both
@pytest.mark.parametrize(
    ("bound", "passed"), [(None, ADDITIVE), (ADDITIVE, None), (ADDITIVE, CAUSAL), (CAUSAL, ADDITIVE)]
)
def test_additive_mask_raises_whether_bound_or_passed(Layer, bound, passed):
    with pytest.raises(ValueError, match=r"mask must not be negative.* as bias"):
        Layer(attention_fn(mask=bound))(X, mask=passed)


@both
@pytest.mark.parametrize(
    ("function", "mask"),
    [
        (jax_hopper.attention, CAUSAL),
        (attention_fn(is_causal=True), CAUSAL),
        (attention_fn(is_causal=True, local_window_size=(3, 0)), WINDOW),
    ],
    ids=["plain", "causal", "window"],
)
def test_decoding_equals_the_whole_sequence(Layer, function, mask):
    assert_close(jnp.concatenate(list(Layer(function).decode(X)), 1), Layer(Layer.own)(X, mask=mask))


@pytest.mark.parametrize(
    ("Layer", "options"),
    [(Linen, {"is_causal": True}), (Linen, {"local_window_size": (3, 0)}), (NNX, {"local_window_size": (3, 0)})],
)
def test_decoding_with_a_plain_partial_raises_and_names_the_adapter(Layer, options):
    with pytest.raises(ValueError, match=r"needs a query_offset.*jax_hopper\.flax\.attention_fn"):
        list(Layer(functools.partial(jax_hopper.attention, **options)).decode(X))


def test_nnx_decodes_when_it_is_told_is_causal():
    layer = NNX(attention_fn())
    layer.module.init_cache(X.shape)
    got = [layer(X[:, position, None], decode=True, is_causal=True) for position in range(12)]
    assert_close(jnp.concatenate(got, 1), NNX(NNX.own)(X, mask=CAUSAL))


@both
def test_window_that_a_wrapper_passes_moves_with_the_query(Layer):
    function = functools.partial(attention_fn(), local_window_size=(3, 0))
    assert_close(jnp.concatenate(list(Layer(function).decode(X)), 1), Layer(Layer.own)(X, mask=WINDOW))


@both
@pytest.mark.parametrize("implementation", KERNELS_ON_GPU)
def test_decoding_on_a_named_kernel(Layer, implementation):
    function = attention_fn(is_causal=True, local_window_size=(3, 0), implementation=implementation)
    got = jnp.concatenate(list(Layer(function, dtype=jnp.float16).decode(X.astype(np.float16))), 1)
    np.testing.assert_allclose(np.float32(got), Layer(Layer.own)(X, mask=WINDOW), atol=1e-2)


@both
@pytest.mark.parametrize(
    "options",
    [{"segment_ids": np.zeros((2, 12), int)}, {"key_ranges": (0, np.arange(12))}, {"bias": np.zeros((12, 12))}],
    ids=lambda options: next(iter(options)),
)
def test_option_that_cannot_be_placed_while_decoding_raises(Layer, options):
    with pytest.raises(ValueError, match=f"While decoding.*{next(iter(options))}"):
        list(Layer(attention_fn(**options)).decode(X))


@pytest.mark.parametrize(("name", "message"), [("causal", "does not have"), ("dropout_rate", "Set them on the module")])
def test_binding_a_wrong_option_raises(name, message):
    with pytest.raises(TypeError, match=message):
        attention_fn(**{name: 1})


@both
@plain_and_bound
def test_dropout_follows_the_module(Layer, function):
    def run(seed, deterministic):
        return Layer(function, dropout_rate=0.5)(X, seed, deterministic=deterministic)

    assert_close(run(1, True), Layer(Layer.own)(X))
    assert_close(run(1, False), run(1, False))
    assert np.abs(run(1, False) - run(2, False)).max() > 0.1


@both
@plain_and_bound
def test_weights_are_sown_as_flax_sows_them(Layer, function):
    assert_close(Layer(function).sown(X, mask=CAUSAL), Layer(Layer.own).sown(X, mask=CAUSAL))


@pytest.mark.parametrize("forced", [False, True])
def test_force_fp32_for_softmax_decides_the_sown_dtype(forced):
    layer = functools.partial(Linen, dtype=jnp.bfloat16, force_fp32_for_softmax=forced)
    got, want = (layer(function).sown(X) for function in (jax_hopper.attention, Linen.own))
    assert got.dtype == want.dtype
    np.testing.assert_allclose(np.float32(got), np.float32(want), atol=2e-2)
    # Weights that had been rounded on the way would not sum to one.
    assert (np.abs(np.float32(got).sum(-1) - 1).max() < 1e-5) == forced


@both
@pytest.mark.parametrize(("dtype", "computed"), [(None, jnp.float32), (jnp.bfloat16, jnp.bfloat16)])
def test_modules_compute_in_float32_unless_told(Layer, dtype, computed):
    got, want = (Layer(function, dtype=dtype)(X.astype(jnp.bfloat16)) for function in (jax_hopper.attention, Layer.own))
    assert got.dtype == want.dtype == computed
    np.testing.assert_allclose(np.float32(got), np.float32(want), atol=2e-5 if dtype is None else 3e-2)


@pytest.mark.filterwarnings("ignore:jax_hopper")
def test_einsum_hooks_are_honoured():
    def scaled(factor):
        return lambda: lambda formula, left, right: factor * jnp.einsum(formula, left, right)

    layer = functools.partial(Linen, qk_attn_weights_einsum_cls=scaled(2), attn_weights_value_einsum_cls=scaled(3))
    assert_close(layer(jax_hopper.attention)(X, mask=CAUSAL), layer(Linen.own)(X, mask=CAUSAL))
