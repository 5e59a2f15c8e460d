"""The examples and the benchmark's tables."""

import dataclasses
import re

import flax.linen as nn
import jax
import numpy as np
import pytest

import jax_hopper
from benchmarks import decode, matmul, report, workloads
from examples import gpt, paged, scaling, train
from tests.programs import launches


def test_demo_learns_and_names_its_implementation():
    lines = []
    run = train.train(40, None, lines.append, products=True)
    assert np.mean(run.losses[-5:]) < 0.7 * run.losses[0]
    for name in ("Attention", "Matmul"):
        assert (f"{name} implementation: xla" in lines) == (jax.default_backend() != "gpu")
    assert lines[-1].startswith("Sample: The value of ") and len(lines[-1]) > 100


def test_scanned_model_trains_on_a_mesh_as_on_one_device_and_gathers_nothing():
    with jax.default_device(jax.devices("cpu")[0]):
        sharded, whole = (scaling.train_on(jax.devices("cpu")[:count], 3) for count in (8, 1))
    np.testing.assert_allclose(sharded.losses, whole.losses, rtol=1e-2)
    assert sharded.losses[-1] < sharded.losses[0]
    assert set(re.findall(r" (all-\w+|all-to-all|collective-permute)(?:-start)?\(", sharded.program)) == {"all-reduce"}


@pytest.mark.gpu("hopper")
def test_scanned_model_runs_its_forward_kernel_once():
    losses = []
    counts = launches(lambda: losses.extend(scaling.train_on(jax.devices()[:1], 40).losses))
    assert counts["hopper_attention_forward"] == counts["hopper_attention_backward"] == 40 * 4
    assert np.mean(losses[-5:]) < 0.7 * losses[0]


@pytest.mark.gpu("hopper")
def test_demo_trains_on_the_kernels_as_it_does_on_xla():
    ours, theirs = train.train(300, products=True), train.train(300, "xla")
    for kernel in ("attention_forward", "matmul"):
        assert [train.implementation_in(run.program, kernel) for run in (ours, theirs)] == ["hopper", "xla"]
    np.testing.assert_allclose(ours.losses[:20], theirs.losses[:20], rtol=5e-3)
    # Later the runs drift apart step by step, as any two roundings do, but fall together.
    np.testing.assert_allclose(*(np.reshape(run.losses, (-1, 50)).mean(1) for run in (ours, theirs)), rtol=5e-2)


def test_gpt2_with_a_paged_cache_gives_the_greedy_tokens_of_no_cache():
    hub = pytest.importorskip("huggingface_hub")
    from examples import gpt2

    try:
        config, params, tokenizer = gpt2.load("distilbert/distilgpt2", jax_hopper.attention)
    except (hub.errors.LocalEntryNotFoundError, hub.errors.HfHubHTTPError) as error:
        pytest.skip(f"the checkpoint cannot be downloaded: {type(error).__name__}")
    tokens = np.array([tokenizer.encode("One, two, three, four, five, six, seven,").ids], np.int32)
    with jax.default_matmul_precision("highest"):
        drawn = paged.generate(config, params, tokens, 5, 0.0, jax.random.key(0))
        assert tokenizer.decode(drawn[0].tolist()) == " eight, nine, ten"
        assert_greedy_without_a_cache(config, params, tokens, drawn)


def assert_greedy_without_a_cache(config, params, prompts, drawn):
    """Each token is the likeliest after those before it, by Flax's own attention over the whole text."""
    model = gpt.GPT(dataclasses.replace(config, attention_fn=nn.dot_product_attention))
    logits = jax.jit(model.apply)({"params": params}, np.concatenate([prompts, drawn], 1))
    np.testing.assert_array_equal(logits[:, prompts.shape[1] - 1 : -1].argmax(-1), drawn)


@pytest.mark.gpu
def test_paged_kernels_give_the_greedy_tokens_of_no_cache():
    """Random weights, since a GPU node may be offline. Large ones, so that attention decides the tokens."""
    config = gpt.Config(50, 128, 128, 2, 2, jax_hopper.attention)
    params = jax.tree.map(lambda x: 2 * x if x.ndim > 2 else x, train.initial_params(config))
    prompts = np.random.default_rng(0).integers(50, size=(3, 21), dtype=np.int32)
    with jax.default_matmul_precision("highest"):
        compiled = paged.generate.lower(config, params, prompts, 80, 0.0, jax.random.key(0)).compile()
        drawn = compiled(params, prompts, jax.random.key(0))
        assert_greedy_without_a_cache(config, params, prompts, drawn)
    assert "attention_decode" in compiled.as_text() and len(np.unique(drawn)) > 5


def test_benchmark_counts_only_the_pairs_that_are_seen():
    workload = workloads.Workload("", 64, 2, 1, 8, value_size=16, batch=3, causal=True, window=9, mean_document=20)
    ids, distance = workload.segment_ids(), np.subtract.outer(np.arange(64), np.arange(64))
    seen = (ids[:, :, None] == ids[:, None]) & (distance >= 0) & (distance < 9)
    assert workload.forward_flops() == seen.sum() * 2 * 2 * (8 + 16)


def test_benchmark_table_shows_a_loss_and_the_geometric_mean():
    row = {"size": 64, "pass": "forward", "bar": None, "refusals": {}}
    rows = [
        {**row, "workload": "won", "tflops": {"jax_hopper": 400, "cuDNN": 100}, "fastest_peer": "cuDNN"},
        {**row, "workload": "lost", "tflops": {"jax_hopper": 100, "cuDNN": 100, "FA3": 400}, "fastest_peer": "FA3"},
    ]
    text = report.tables(rows)
    assert "| lost | 100 | 100 | 400 | 0.25 | 1.00 |" in text
    assert "| D=64 forward | 2.00 | 1.00 |" in text


def test_matmul_table_counts_the_faster_peer_and_not_the_less_accurate_one():
    row = {"work": "Float8", "out_of_memory": []}
    rows = [
        {**row, "shape": "won", "tflops": {"jax_hopper": 400, "XLA": 50, matmul.CUBLAS: 100}},
        {**row, "shape": "lost", "tflops": {"jax_hopper": 100, "XLA": 400, matmul.products.QUICK_SUMS: 800}},
    ]
    text = matmul.tables(rows)
    assert "| Float8: lost | 100 | 400 |  | 800 | 0.25 |" in text
    assert "| Float8 | 1.000 |" in text


def test_decode_table_counts_the_faster_peer_and_leaves_other_fillings_out_of_the_mean():
    times = {"jax_hopper": 10, "cuDNN": 40, "FA3": 5, "Float8": 6, **{f"Pages of {n}": 12 for n in (16, 64, 256)}}
    rows = [{"workload": "full", "bytes": 2e7, "is_on_grid": True, "microseconds": times}]
    rows.append({**rows[0], "workload": "uneven", "is_on_grid": False, "microseconds": {"jax_hopper": 1, "FA3": 9}})
    text = decode.tables(rows, 4e12)
    assert "| full | 10.0 | 40.0 | 5.0 |  | 0.50 | 2000 | 50% |" in text and "T=1: 0.500." in text
    assert "| full | +20.0% | +20.0% | +20.0% | 2.00 |" in text
