"""Our products under Qwix, with JAX's own under the same provider as the yardstick."""

import functools
import subprocess
import sys
from types import SimpleNamespace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_hopper
from tests.libraries import recipes
from tests.libraries.providers import PROVIDERS, X, assert_same, nnx, outcome, prepared, qwix, with_gradients
from tests.machine import thorough

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:qwix")

BIAS, SIZES = np.linspace(-1, 1, 16, dtype=np.float32), np.array([5, 0, 11], np.int32)


def stock_matmul(a, b, bias, *, activation, transpose_b):
    return getattr(jax.nn, activation)(jax.lax.dot_general(a, b, (((2,), (int(transpose_b),)), ((), ()))) + bias)


STOCK = SimpleNamespace(dot_general=jax.lax.dot_general, ragged_dot=jax.lax.ragged_dot, matmul=stock_matmul)


class Product(nn.Module):
    function: object
    shape: tuple = (32, 16)

    @nn.compact
    def __call__(self, x):
        return self.function(x, self.param("kernel", nn.initializers.normal(0.2), self.shape, x.dtype))


def projections(ops):
    return {"qkv_dot_general": ops.dot_general, "out_dot_general": ops.dot_general}


def einsum(ops):
    return lambda formula, x, w, **_: jnp.einsum(formula, x, w, _dot_general=ops.dot_general)


LAYERS = {
    "Dense": lambda ops, **more: nn.Dense(16, dot_general=ops.dot_general, **more),
    "DenseGeneral": lambda ops, **more: nn.DenseGeneral((2, 8), axis=(-2, -1), dot_general=ops.dot_general, **more),
    "Linear": lambda ops, **more: nnx.Linear(32, 16, dot_general=ops.dot_general, rngs=nnx.Rngs(0), **more),
    "LinearGeneral": lambda ops, **more: nnx.LinearGeneral(
        32, (2, 8), dot_general=ops.dot_general, rngs=nnx.Rngs(0), **more
    ),
    "linen projections": lambda ops, **more: nn.MultiHeadDotProductAttention(2, **projections(ops), **more),
    "nnx projections": lambda ops, **more: nnx.MultiHeadAttention(
        2, 32, decode=False, rngs=nnx.Rngs(0), **projections(ops), **more
    ),
    "einsum": lambda ops, **more: nnx.Einsum("btd,df->btf", (32, 16), einsum_op=einsum(ops), rngs=nnx.Rngs(0), **more),
    "matmul": lambda ops, **_: Product(lambda x, w: ops.matmul(x, w, BIAS, activation="gelu", transpose_b=False)),
    "transposed matmul": lambda ops, **_: Product(
        lambda x, w: ops.matmul(x, w, BIAS, activation="relu", transpose_b=True), (16, 32)
    ),
    "ragged_dot": lambda ops, **_: Product(lambda x, w: ops.ragged_dot(x.reshape(16, 32), w, SIZES), (3, 32, 16)),
}
_SAMPLE = {
    "Dense": ["lora", "qlora", "ptq", "static ptq", "qt"],
    "DenseGeneral": ["ptq of weights"],
    "Linear": ["lora", "ptq", "qt"],
    "LinearGeneral": ["qlora"],
    "linen projections": ["lora"],
    "nnx projections": [],
    "einsum": ["lora"],
    "matmul": ["qlora"],
    "transposed matmul": ["lora"],
}
CASES = [
    pytest.param(layer, name, marks=() if name in sample else pytest.mark.thorough)
    for layer, sample in _SAMPLE.items()
    for name in PROVIDERS
]


@pytest.mark.parametrize(("layer", "provider"), [*CASES, ("ragged_dot", "qt")])
def test_variables_outputs_and_gradients_are_those_of_the_stock_layer(layer, provider):
    # The einsums of Flax's own attention are not under test.
    rule = {"op_names": ["dot_general"]} if "projections" in layer else {}
    got, want = (outcome(LAYERS[layer](ops), PROVIDERS[provider](**rule)) for ops in (jax_hopper, STOCK))
    assert_same(got, want)
    apply, variables = prepared(LAYERS[layer](STOCK), None)
    assert np.abs(got[1][0] - apply(variables, X)).max() > 1e-3


@pytest.mark.parametrize("provider", ["lora", "ptq"])
def test_provider_that_leaves_jaxs_ragged_dot_alone_reports_its_rule_as_unused(provider):
    provider = PROVIDERS[provider]()
    assert_same(outcome(LAYERS["ragged_dot"](jax_hopper), provider), outcome(LAYERS["ragged_dot"](STOCK), None))
    assert len(provider.get_unused_rules()) == 1


class TwoWeights(nnx.Module):
    def __init__(self, product):
        self.first, self.second = (nnx.Param(jnp.asarray(w)) for w in 0.2 * recipes.normal(2, 32, 32))
        self.product = product

    def __call__(self, x):
        return self.product(self.product(x, self.first), self.second)


def test_matmul_takes_nnx_parameters_of_one_shape_as_they_are():
    def stock(x, w):
        return jax.lax.dot_general(x, w[...], (((2,), (0,)), ((), ())))

    got, want = (outcome(TwoWeights(product), PROVIDERS["lora"]()) for product in (jax_hopper.matmul, stock))
    assert_same(got, want)
    assert sum("lora" in path for path in got[0]) == 4


def kernels(model, provider):
    x = jnp.asarray(X, jnp.bfloat16)
    records = jax_hopper.explain(with_gradients, *prepared(model, provider, x), x)
    return sorted((record.op, record.kernel) for record in records)


@pytest.mark.parametrize("layer", ["Dense", "Linear", "einsum", "matmul", "ragged_dot"])
@pytest.mark.parametrize("provider", ["lora", "ptq", "qt"])
def test_layer_that_no_rule_matches_keeps_its_kernels(layer, provider, offline):
    model = LAYERS[layer](jax_hopper, dtype=jnp.bfloat16)
    found = kernels(model, PROVIDERS[provider](module_path="elsewhere"))
    assert found == kernels(model, None)
    assert [kernel for _, kernel in found] == ["hopper"] * 3


@pytest.mark.parametrize("layer", ["Dense", "LinearGeneral", "einsum", "matmul"])
def test_base_product_under_lora_keeps_its_kernels(layer, offline):
    found = kernels(LAYERS[layer](jax_hopper, dtype=jnp.bfloat16), PROVIDERS["lora"]())
    assert [op for op, kernel in found if kernel == "hopper"] == ["dot_general", *["dot_general backward"] * 2]


def test_named_kernel_runs_under_lora_and_raises_under_quantisation(offline):
    model = nn.Dense(
        16, dtype=jnp.bfloat16, dot_general=functools.partial(jax_hopper.dot_general, implementation="hopper")
    )

    def explain(provider):
        return jax_hopper.explain(
            qwix.quantize_model(model, PROVIDERS[provider]()).init_with_output, jax.random.key(0), X
        )

    assert [record.kernel for record in explain("lora")] == ["hopper"]
    with pytest.raises(ValueError, match="implementation='hopper' cannot run: a Qwix rule quantises"):
        explain("ptq")


UNSUPPORTED = {
    "gated_matmul": Product(lambda x, w: jax_hopper.gated_matmul(x, w, w)),
    "matmul": Product(jax_hopper.matmul, (2, 32, 16)),
    "moe": Product(lambda x, w: jax_hopper.moe(x, w, w, w, np.zeros((2, 8, 1), int), x[..., :1]), (2, 32, 32)),
    "linear_cross_entropy": Product(lambda x, w: jax_hopper.linear_cross_entropy(x, w, np.zeros((2, 8), int))),
    "ragged_dot": Product(lambda x, w: jax_hopper.ragged_dot(x[0], w, SIZES, transpose_rhs=True), (3, 16, 32)),
}


@pytest.mark.parametrize("name", UNSUPPORTED)
@pytest.mark.parametrize("provider", ["lora", "ptq", "qt"])
def test_rule_that_cannot_take_effect_raises(name, provider):
    with pytest.raises(ValueError, match=f"A Qwix rule matches {name}.*module_path"):
        prepared(UNSUPPORTED[name], PROVIDERS[provider]())


@pytest.mark.parametrize("name", [thorough(x) if x in ("moe", "linear_cross_entropy") else x for x in UNSUPPORTED])
def test_rule_that_only_exempts_a_module_changes_nothing(name):
    exempting = qwix.PtqProvider([qwix.QuantizationRule(), qwix.QuantizationRule(weight_qtype="int8")])
    assert_same(outcome(UNSUPPORTED[name], exempting), outcome(UNSUPPORTED[name], None))


def test_example_in_the_docs_adds_lora_and_keeps_the_kernel(offline):
    records = jax_hopper.explain(lambda: recipes.run("Qwix")["y"])
    assert [record.kernel for record in records] == ["hopper"]
    assert recipes.run("Qwix")["variables"]["params"].keys() == {"kernel", "bias", "kernel_lora_a", "kernel_lora_b"}


def test_qwix_is_not_imported_unless_the_user_imports_it():
    code = "import sys, jax_hopper, numpy; x = numpy.eye(2); jax_hopper.matmul(x, x); sys.exit('qwix' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
