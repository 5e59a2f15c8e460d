"""The layers under `vmap`, remat and meshes."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.ad_checkpoint import saved_residuals
from jax.sharding import PartitionSpec as P

import jax_hopper
from tests import machine
from tests.accuracy import assert_close
from tests.layers import cases
from tests.machine import thorough
from tests.scaling.cases import Case, collectives

LOSS = cases.cross_entropy((4, 6), 8, 272, return_entropy=True)
MEAN = cases.cross_entropy((4, 6), 8, 272, reduction="mean", z_loss=0.01)
MOE = cases.moe((4, 6), 2, 4, 8, 16)
BIASED = cases.moe((4, 6), 2, 4, 8, 16, biases=("up",), activation=cases.OF_BOTH)


@pytest.mark.parametrize("implementation", machine.ROUTES)
@pytest.mark.parametrize(
    ("call", "mapped"),
    [
        (MOE, ["w_up", "experts"]),
        *(thorough(LOSS, names) for names in (["x"], ["w"], ["labels"], ["x", "w", "labels"])),
        thorough(MEAN, ["x", "labels"]),
        (BIASED, ["b_up"]),
        *(thorough(MOE, names) for names in (["x"], ["w_down"], ["weights"], ["experts"])),
    ],
)
def test_gradient_of_a_checkpointed_vmap_is_as_a_loop(call, mapped, implementation):
    given, cotangents = call.arrays | call.options, call.cotangents()
    examples = [{name: np.roll(given[name], shift, 0) for name in mapped} for shift in range(2)]
    stacked = jax.tree.map(lambda *x: np.stack(x), *examples)

    def results(arrays):
        own = {name: arrays.get(name, x) for name, x in stacked.items()}
        return jax.vmap(lambda own: call.function(**given | arrays | own, implementation=implementation))(own)

    def both(arrays):
        outputs, pullback = jax.vjp(jax.checkpoint(results), arrays)
        return outputs | pullback(jax.tree.map(lambda x: jnp.stack([x, x]), cotangents))[0]

    got = jax.jit(both)({name: stacked.get(name, x) for name, x in call.arrays.items()})
    loop = [
        call.reference({name: x.get(name, own) for name, own in call.arrays.items()}, call.options | x, cotangents)
        for x in examples
    ]
    for name, x in got.items():
        each = np.stack([found[name] for found in loop])
        assert_close(x, (each if name in (*mapped, *cotangents) else each.sum(0)).astype(x.dtype))


@pytest.mark.parametrize("implementation", machine.ROUTES)
@pytest.mark.parametrize(("call", "mapped"), [(MEAN, "labels"), thorough(MEAN, "w"), (MOE, "experts")])
def test_vmap_of_a_gradient_is_as_a_loop(call, mapped, implementation):
    given, cotangents = call.arrays | call.options, call.cotangents()
    examples = np.stack([given[mapped], np.roll(given[mapped], 1, 0)])

    def both(own):
        arrays, options = (
            {name: own if name == mapped else x for name, x in y.items()} for y in (call.arrays, call.options)
        )
        return arrays, options

    def gradients(own):
        arrays, options = both(own)
        return call.with_gradients(implementation, arrays, cotangents, **options)

    loop = [call.reference(*both(own), cotangents) for own in examples]
    for name, x in jax.jit(jax.vmap(gradients))(examples).items():
        assert_close(x, np.stack([found[name] for found in loop]).astype(x.dtype))


@pytest.mark.parametrize(("call", "mapped"), [(MOE, "x"), (MOE, "w_up"), (MEAN, "w")])
def test_gradients_under_a_vmap_of_nothing(call, mapped):
    def total(own):
        return sum(x.sum() for x in call(None, {mapped: own}).values())

    none = call.arrays[mapped][None][:0]
    for gradient in jax.vmap(jax.grad(total)), jax.grad(lambda x: jax.vmap(total)(x).sum()):
        assert jax.jit(gradient)(none).shape == none.shape


def test_no_policy_of_ours_keeps_the_gradient_of_w():
    loss = jax.checkpoint(lambda x: MEAN(None, x), policy=jax_hopper.checkpoint_policies.kernels_saveable)
    assert all("argument" in why for x, why in saved_residuals(loss, MEAN.arrays) if x.size >= MEAN.arrays["w"].size)


@pytest.mark.parametrize(("call", "products"), [(LOSS, 1), (MOE, 2)])
def test_policy_spares_the_second_forward_pass(call, products, unbuilt):
    def count(policy):
        layer = jax.checkpoint(lambda x: sum(jnp.sin(y).sum() for y in call(None, x).values()), policy=policy)
        return sum(" " not in record.op for record in jax_hopper.explain(jax.value_and_grad(layer), call.arrays))

    assert (count(jax_hopper.checkpoint_policies.kernels_saveable), count(None)) == (products, 2 * products)


def _sharded(call, tokens, **specs):
    """The tokens are sharded too. The results are added up, and a reduced loss is repeated for each token."""

    def zeros(given):
        return jnp.zeros_like(given["labels"], np.float32) if "labels" in given else 0

    arrays = call.arrays | {name: x.astype(np.int32) for name, x in call.options.items() if isinstance(x, np.ndarray)}
    specs = {name: specs.get(name, P() if name == "w" or name.startswith(("w_", "b_")) else tokens) for name in arrays}
    return Case(
        lambda **given: sum(call.function(**call.options | given).values(), zeros(given)),
        (2, 2),
        {name: (arrays[name], specs[name]) for name in sorted(arrays, key=lambda name: name != "x")},
        shard=(),
    )


def _experts(*spec):
    return {"w_gate": P(*spec), "w_up": P(*spec), "w_down": P(spec[0], spec[2], spec[1])}


BOTH, SUM = P("data", "model"), {"all-reduce"}
# With the collectives of the forward pass.
SHARDED = {
    "loss, tokens": (_sharded(LOSS, BOTH), set()),
    "loss, vocabulary": (_sharded(LOSS, P("data"), w=P(None, "model")), SUM),
    "mean, tokens": (_sharded(MEAN, BOTH), SUM),
    "mean, vocabulary": (_sharded(MEAN, P("data"), w=P(None, "model")), SUM),
    "moe, tokens": (_sharded(MOE, BOTH), set()),
    "moe, hidden": (_sharded(MOE, P("data"), **_experts(None, None, "model")), SUM),
    "biased, experts": (_sharded(BIASED, P("data"), b_up=P("model"), **_experts("model", None, None)), SUM),
    "biased, hidden": (_sharded(BIASED, P("data"), b_up=P(None, "model"), **_experts(None, None, "model")), SUM),
    "moe, experts": (_sharded(MOE, P("data"), **_experts("model", None, None)), SUM),
}
_QUICK = [
    ("loss, vocabulary", "Auto"),
    ("loss, tokens", "shard_map"),
    ("mean, tokens", "Auto"),
    ("mean, vocabulary", "Explicit"),
    ("moe, tokens", "Auto"),
    ("moe, experts", "Explicit"),
    ("biased, experts", "Auto"),
]
_PAIRS = [
    (name, style) for name in SHARDED for style in ("Auto", "Explicit", "shard_map")[: 2 + (not SHARDED[name][1])]
]


@pytest.mark.parametrize(("name", "style"), [pair if pair in _QUICK else thorough(*pair) for pair in _PAIRS])
def test_meshes_give_the_references_results_and_gather_nothing(name, style):
    (case, expected), call = (
        SHARDED[name],
        {"loss": LOSS, "mean": MEAN, "moe": MOE, "biased": BIASED}[name.split(",")[0]],
    )
    with case.sharded(style) as (forward, both, arguments):
        compiled = both.lower(*arguments).compile()
        output, grads = jax.device_get(compiled(*arguments))
        assert set(collectives(compiled)) == SUM
        assert expected or not collectives(forward.lower(*arguments).compile())
    names = call.cotangents()
    want = call.reference(
        call.arrays, call.options, dict.fromkeys(names, output.sum() if call is MEAN else output.astype(np.float64))
    )
    assert_close(output, sum((want[name] for name in names), np.zeros(output.shape)).astype(output.dtype))
    assert_close(grads, {name: want[name].astype(x.dtype) for name, x in grads.items()})


@pytest.mark.thorough
@pytest.mark.parametrize("style", ["Explicit", "Auto"])
def test_tokens_are_gathered_rather_than_a_vocabulary_on_the_same_mesh_axis(style):
    with _sharded(LOSS, BOTH, w=P(None, "model")).sharded(style) as (_, both, arguments):
        text = both.lower(*arguments).compile().as_text()
    gathered = re.findall(r"\[([\d,]+)\]\S* all-gather", text)
    assert gathered and not any("272" in shape for shape in gathered)
