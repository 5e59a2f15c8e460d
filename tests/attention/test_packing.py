"""Calls with few tiles, whose heads are packed or whose sums are split."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_hopper
from jax_hopper.ops import backends, tuning
from jax_hopper.spec.attention import xla
from tests import machine
from tests.attention import cases, judge
from tests.attention.cases import CASES, F16, F32, alike, coin, dropout, everything, ints, poisoned
from tests.attention.judge import random_call
from tests.attention.routes import ON_HOPPER, on_hopper, quick_to_interpret

FEW_TILES = {
    "causal": lambda: random_call((2,), 17, 700, N=8, K=2, D=128, is_causal=True, query_offset=ints(683, 40)),
    "group of 7": lambda: random_call((1,), 50, 500, N=7, K=1, local_window_size=(300, 9), query_offset=350),
    "group of 71": lambda: random_call((1,), 19, 300, N=71, K=1, D=40, Dv=256, return_residual=True),
    "no sinks": lambda: everything(40, 400, N=6, K=2, D=192, Dv=128, bias=None, sinks=None),
    "mask of floats": lambda: random_call((2,), 30, 300, N=4, K=2, mask=coin(30, 300).astype(F32)),
    "three consumers": lambda: random_call((1,), 76, 2500, N=4, K=2, is_causal=True, query_offset=2400),
    "everything": lambda: everything(40, 400, N=8, K=2),
    "mask by head": lambda: random_call((2,), 30, 300, N=4, K=2, mask=coin(4, 1, 300), **dropout()),
    "padding": lambda: poisoned(T=20, S=600, N=4, K=2, D=256, **cases.lengths(ints(20, 7), ints(0, 333))),
    "low logits": lambda: cases.shifted(-65536, T=40, S=400, N=8, K=1, sinks=np.full(8, -65536, F32)),
    "alike": lambda: alike(0.05, T=64, S=2000, K=2, dtype=F16),
}
PACKED_AND_SPLIT = [
    {"packs_gqa": True, "splits": 3},
    {"packs_gqa": True, "splits": 1},
    machine.thorough({"packs_gqa": False, "splits": 7}),
]


@pytest.mark.gpu("hopper")
@pytest.mark.parametrize("fields", PACKED_AND_SPLIT)
@pytest.mark.parametrize("name", FEW_TILES)
def test_packed_and_split_calls_meet_the_accuracy_rule(name, fields):
    with tuning.override({f"attention.hopper.{field}": x for field, x in fields.items()}):
        judge.check(FEW_TILES[name](), "hopper")


@pytest.mark.interpreted
@pytest.mark.skipif(not machine.INTERPRETING, reason="runs in the interpreter")
@pytest.mark.parametrize("name", quick_to_interpret(FEW_TILES, "group of 7", "low logits"))
def test_combining_keeps_the_results(name, monkeypatch):
    """XLA stands in for the Hopper kernel, and deals the keys out among the splits."""
    from jax_hopper.kernels.attention.sm90 import config, forward_launch

    def launch(_kernel, spec, *_):
        inputs, keys = spec.inputs, spec.inputs.key.shape[-3]
        own = np.arange(keys) % 3 == np.arange(3).reshape(1, -1, 1, 1, 1)
        inputs = inputs._replace(mask=own if inputs.mask is None else own & (inputs.mask != 0))
        return {name: x for name, x in xla.run_forward(spec._replace(inputs=inputs)).items() if name != "residual"}

    def run(spec):
        return forward_launch.run(spec, None, config.ForwardConfig(2, 128, 64, 64, 1, 2, splits=3))

    monkeypatch.setattr(forward_launch, "_launch", launch)
    monkeypatch.setattr(backends, "ATTENTION", dataclasses.replace(backends.ATTENTION, fallback=run))
    judge.check(FEW_TILES[name](), None)


@pytest.mark.gpu("hopper")
@pytest.mark.parametrize("name", ["alike_token_long", "alike_token_long_wide", "logits_that_keep_rising_slowly"])
def test_long_rows_are_right_unsplit_too(name):
    with tuning.override({"attention.hopper.splits": 1}):
        judge.check(CASES[name](), "hopper")


def _all_but_by_head(T, S, **arguments):
    return everything(T, S, **{"N": 6, "K": 2, "D": 24, "bias": None, "sinks": None} | arguments)


# The back end of the backward pass, and a call that XLA packs for it.
PACKED = {
    "short": ("short", lambda: _all_but_by_head(20, 30, K=1)),
    "short, float32": ("short", lambda: random_call((2,), 17, N=8, K=1, D=136, dtype=F32, is_causal=True)),
    "wide": ("materialized", lambda: _all_but_by_head(20, 260, D=264)),
    "wide, padding": (
        "materialized",
        lambda: poisoned(T=20, S=200, N=2, K=1, D=320, **cases.lengths(ints(20, 7), ints(0, 133))),
    ),
    "odd size": ("portable", lambda: _all_but_by_head(9, 260, D=20, mask=coin(6, 1, 260))),
    "float32": ("float32", lambda: _all_but_by_head(50, 300, dtype=F32)),
    "hopper": ("hopper", lambda: _all_but_by_head(12, 2200, D=64)),
}


@pytest.fixture
def packings(monkeypatch):
    """The kinds of spec that XLA has packed."""
    from jax_hopper.kernels.attention import pack_gqa

    kinds, packed = set(), pack_gqa._packed_spec
    monkeypatch.setattr(pack_gqa, "_packed_spec", lambda spec: kinds.add(type(spec).__name__) or packed(spec))
    return kinds


def _packed_cases(*quick):
    names = [
        name for name, (kernel, _) in PACKED.items() if not (machine.INTERPRETING and kernel in ("float32", "hopper"))
    ]
    return quick_to_interpret(names, *quick)


@on_hopper
@pytest.mark.parametrize("name", _packed_cases("short", "odd size"))
def test_gradients_of_packed_heads_meet_the_accuracy_rule(name, chosen, packings):
    kernel, call = PACKED[name][0], PACKED[name][1]()
    assert chosen(call) == {kernel}
    judge.check(call, "triton")
    assert "BackwardSpec" in packings


@on_hopper
@pytest.mark.parametrize("name", quick_to_interpret(["short, float32", "wide", "odd size"], "odd size"))
def test_tangents_of_packed_heads_are_right(name, chosen, packings):
    judge.check_derivatives(PACKED[name][1](), "triton", modes=["forward"])
    assert packings == {"ForwardSpec", "TangentSpec"}


@pytest.mark.parametrize(
    "implementation",
    [pytest.param("portable", marks=ON_HOPPER), pytest.param("triton", marks=pytest.mark.gpu("hopper"))],
)
@pytest.mark.parametrize(
    "options", [{}, {"key_ranges": (0, np.where(np.arange(300) < 20, 130, 0))}], ids=["all", "idle splits"]
)
def test_splits_of_the_queries_meet_the_accuracy_rule(options, implementation, monkeypatch):
    from jax_hopper.kernels.attention import splits

    monkeypatch.setattr(splits, "query_splits", lambda *_: 3)
    judge.check(random_call((1,), 300, 130, N=4, K=2, D=16, dtype=F32, **options), implementation)


@pytest.mark.parametrize("keys", [100, 200])
def test_many_float32_queries_over_few_keys_fill_the_gpu(keys, launched):
    def loss(query, key):
        return jax_hopper.attention(query, key, key).sum()

    arrays = (jax.ShapeDtypeStruct((1, length, 2, 64), F32) for length in (2**16, keys))
    machine.lower_for_cuda(jax.grad(loss, 1), *arrays)
    [ctas] = [x["grid"] for x in launched if x["name"].endswith("key_value_grads")]
    assert ctas >= 132


@pytest.mark.gpu("hopper")
@pytest.mark.parametrize(("queries", "keys", "size"), [(9, 40, 128), (8, 100, 80), (20, 300, 72), (20, 300, 160)])
def test_every_packed_pass_finds_the_one_key_of_a_huge_float32_score(queries, keys, size, packings):
    query, key, value, _ = random_call((8,), queries, keys, N=4, K=1, D=size, dtype=F32).arrays.values()

    @jax.jit
    def total_weights(value):
        attend = functools.partial(jax_hopper.attention, query * 2**15, key * 2**15, implementation="triton")
        output, pullback = jax.vjp(attend, value)
        [value_grad] = pullback(jnp.ones_like(output))
        return value_grad.sum(-3) / (4 * queries), jax.jvp(attend, [value], [jnp.ones_like(value)])[1]

    for total in total_weights(value):
        np.testing.assert_allclose(total, 1, atol=1e-3)
    assert len(packings) == 3


@pytest.mark.parametrize("shape", [(4, 1, 96, 32768), (4, 64, 1, 32768)])
def test_packing_makes_no_mask_much_larger_than_the_keys(shape, launched):
    query, key = (jax.ShapeDtypeStruct(x, F16) for x in ((4, 96, 64, 64), (4, 32768, 1, 64)))
    attend = jax.grad(lambda query, key, mask: jax_hopper.attention(query, key, key, mask=mask).sum())
    machine.lower_for_cuda(attend, query, key, jax.ShapeDtypeStruct(shape, bool))
    masks = [x["mask"][0].size for x in launched if x["name"] == "attention_pack_mask"]
    assert max(masks) == np.prod(shape)


def test_paged_prefill_of_few_queries_is_packed(offline):
    query, pages = (jax.ShapeDtypeStruct(x, F16) for x in ((2, 20, 8, 512), (80, 16, 1, 512)))
    tables = (jax.ShapeDtypeStruct(x, np.int32) for x in ((2, 40), (2,)))
    [record] = jax_hopper.explain(jax_hopper.paged_attention, query, pages, pages, *tables)
    assert record.kernel == "materialized"
