"""Qwix's providers, and how to run a Flax model under one."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.machine import import_nnx

nnx, qwix = import_nnx(), pytest.importorskip("qwix")

X = np.random.default_rng(0).standard_normal((2, 8, 32), np.float32)
# The default of zeros would hide a LoRA that is not applied.
_LORA = {"rank": 4, "alpha": 2.0, "lora_b_initializer": nn.initializers.normal(0.3)}
_INT8 = {"weight_qtype": "int8", "act_qtype": "int8"}
PROVIDERS = {
    "lora": lambda **rule: qwix.LoraProvider(**_LORA, **rule),
    "qlora": lambda **rule: qwix.LoraProvider(**_LORA, weight_qtype="int4", **rule),
    "ptq": lambda **rule: qwix.PtqProvider([qwix.QuantizationRule(**_INT8, **rule)]),
    "ptq of weights": lambda **rule: qwix.PtqProvider([qwix.QuantizationRule(weight_qtype="int4", **rule)]),
    "static ptq": lambda **rule: qwix.PtqProvider([qwix.QuantizationRule(**_INT8, act_static_scale=True, **rule)]),
    "qt": lambda **rule: qwix.QtProvider([qwix.QtRule(**_INT8, bwd_qtype="int8", **rule)]),
}


def prepared(model, provider, x=X):
    """The model under the provider, as a function of its variables and its input; and those variables."""
    if isinstance(model, nnx.Module):
        graph, state = nnx.split(qwix.quantize_model(model, provider, x, rngs=nnx.Rngs(1)) if provider else model)
        return lambda state, x: nnx.merge(graph, state)(x), state
    model = qwix.quantize_model(model, provider) if provider else model
    return model.apply, model.init(jax.random.key(0), x)


def with_gradients(apply, variables, x):
    """The output, and the gradients of the input and of every variable that is a float."""
    output, pullback = jax.vjp(apply, variables, x)
    grads = jax.tree.leaves(pullback(jnp.cos(output)))
    return output, [grad for grad in grads if grad.dtype != jax.dtypes.float0]


def outcome(model, provider):
    apply, variables = prepared(model, provider)
    paths = {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(variables)}
    return paths, jax.jit(with_gradients, static_argnums=0)(apply, variables, X)


def assert_same(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for x, y in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        np.testing.assert_allclose(np.float32(x), np.float32(y), rtol=1e-5, atol=2e-5)
