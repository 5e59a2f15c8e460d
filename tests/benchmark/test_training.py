"""The training steps, their baselines and their targets."""

import dataclasses
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import experts, memory, pallas_ragged, publish, suites, training
from benchmarks.llama import Llama, Ops
from benchmarks.record import OURS
from tests.accuracy import assert_close
from tests.benchmark.runs import TINY, made_up, target
from tests.machine import lower_for_cuda

LLAMA, EXPERTS = training.WORKLOADS


def size(workload):
    (params, _), _ = jax.eval_shape(workload.start)
    return sum(x.size for x in jax.tree.leaves(params))


def lowered(workload, name, transform):
    (params, _), _ = jax.eval_shape(workload.start)
    tokens = jax.ShapeDtypeStruct((1, workload.length), jnp.int32)
    return lower_for_cuda(
        transform(Llama(workload.shape, workload.implementations[name]).apply), params, tokens, tokens
    ).as_text()


def test_llama_has_its_published_size_and_leaves_no_product_to_xla_and_no_whole_logits(unbuilt):
    assert size(LLAMA) == 1_235_814_400
    text = lowered(LLAMA, OURS, lambda loss: loss)
    assert "triton_kernel_call" in text and "stablehlo.dot_general" not in text and "8192x128256x" not in text


@pytest.mark.thorough
def test_experts_by_hand_lower_to_six_pallas_kernels(unbuilt, monkeypatch):
    """Two products and their gradients, so the checkpoint makes none again."""
    pallas_ragged.load()
    # The transposed kernel asks the first device how many SMs it has.
    with_gpu = types.SimpleNamespace(**vars(jax) | {"devices": lambda: [types.SimpleNamespace(core_count=132)]})
    monkeypatch.setattr("jax.experimental.pallas.ops.gpu.transposed_ragged_dot_mgpu.jax", with_gpu)
    assert lowered(EXPERTS, training.BY_HAND, jax.value_and_grad).count("custom_call @mosaic_gpu") == 6


def test_pallas_has_the_tiles_that_won_in_the_published_record():
    rows = [row for row in suites.load(publish.ROOT / publish.RECORD).suites["matmul"] if "tiles" in row]
    assert rows
    for row in rows:
        k, n = map(int, row["workload"].split()[-1].split("→"))
        won = [name.partition(" in ")[2] for name in row["tiles"]]
        assert won == [repr(x) for x in pallas_ragged.best_tiles(k, n)[: len(won)]]


def test_experts_by_hand_give_the_result_and_gradients_of_moe():
    rng = np.random.default_rng(0)
    shapes = (24, 16), (5, 16, 2, 8), (5, 8, 16), (24, 3), (24, 16)
    *primals, cotangent = (rng.standard_normal(shape, np.float32) for shape in shapes)
    chosen = rng.choice(np.array([0, 1, 3, 4], np.int32), (24, 3))  # One expert is idle.

    def both(moe, *primals):
        output, pullback = jax.vjp(lambda x, gate_up, down, weights: moe(x, gate_up, down, chosen, weights), *primals)
        return output, pullback(cotangent)

    forms = functools.partial(experts.by_hand, jax.lax.ragged_dot), training.our_ops("xla").moe
    with jax.default_matmul_precision("highest"):
        assert_close(*(jax.jit(functools.partial(both, moe))(*primals) for moe in forms))


@pytest.mark.thorough
def test_implementations_agree_and_stock_flax_is_checkpointed_if_it_must_be(monkeypatch):
    theirs = Ops(functools.partial(jax.nn.dot_product_attention, is_causal=True))
    forms = {OURS: training.our_ops(None), training.CUDNN: theirs, training.FLAX: Ops()}
    monkeypatch.setattr(memory, "fits", lambda _: False)
    monkeypatch.setattr(memory, "limit", lambda: 2**30)
    row = training._measure(dataclasses.replace(TINY, implementations=forms))
    assert list(row["seconds"]) == list(row["peak_bytes"]) == [OURS, training.CUDNN, training.CHECKPOINTED_FLAX]
    assert row["loss"] == pytest.approx(np.log(50), abs=1)


@pytest.mark.thorough
def test_steps_with_experts_agree():
    ours, shape = training.our_ops(None), dataclasses.replace(TINY.shape, experts=4, top_k=2)
    forms = {OURS: ours, training.BY_HAND: dataclasses.replace(ours, moe=Ops().moe)}
    row = training._measure(dataclasses.replace(EXPERTS, shape=shape, length=128, implementations=forms))
    assert list(row["seconds"]) == list(forms) and 0 < row["relative_errors"][OURS] < 5e-2


@pytest.mark.parametrize("wrong", [{"loss": 10.1}, {"key": 1.1}, {"key": np.nan}])
def test_training_refuses_an_implementation_that_disagrees(wrong):
    want = {"loss": 10.0, "key": 1.0}
    assert training.check("close", {"loss": 10.001, "key": 1.01}, want) == pytest.approx(0.01)
    with pytest.raises(RuntimeError, match=next(iter(wrong))):
        training.check("far", want | wrong, want)


@pytest.mark.parametrize(("peak", "met"), [(3e10, "yes"), (3.01e10, "**no**")])
def test_llama_is_held_to_a_quarter_less_memory(peak, met):
    run = made_up()
    run.suites["training"][0]["peak_bytes"][OURS] = peak
    assert target(run, f"training: {LLAMA.name}, peak memory")[1:] == ["1.333", met]


def test_either_step_may_be_measured_alone():
    assert [suites.SUITES["training"].matching(x) for x in ("Llama", "Experts")] == [[LLAMA], [EXPERTS]]
    run = made_up()
    del run.suites["training"][0]
    assert target(run, f"training: {EXPERTS.name}, our ops") == ["1.100", "1.000", "yes"]
    assert target(run, f"training: {LLAMA.name}, our ops") == ["", "1.200", "not measured"]
    assert "not measured" in suites.tables(run)[f"training: {LLAMA.name}"]
