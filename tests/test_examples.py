"""The examples."""

import dataclasses
import importlib
import re

import flax.linen as nn
import jax
import numpy as np
import pytest

import jax_hopper
from examples import gpt, paged, scaling, train
from tests.programs import launches


def test_demo_learns_and_names_its_implementation():
    lines = []
    run = train.train(40, None, lines.append, products=True)
    assert np.mean(run.losses[-5:]) < 0.7 * run.losses[0]
    for name in ("Attention", "Matmul"):
        assert (f"{name} implementation: xla" in lines) == (jax.default_backend() != "gpu")
    assert lines[-1].startswith("Sample: The value of ") and len(lines[-1]) > 100


def test_demo_learns_with_experts_and_samples_from_them():
    lines = []
    run = train.train(30, None, lines.append, experts=4)
    assert np.mean(run.losses[-5:]) < 0.7 * run.losses[0]
    assert len(run.params["block0"]["experts"]["down"]) == 4 and "down" not in run.params["block0"]
    assert lines[-1].startswith("Sample: The value of ") and len(lines[-1]) > 100


@pytest.mark.parametrize("count", ["1", "-2"])
def test_demo_refuses_too_few_experts(count, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["train", "--experts", count])
    with pytest.raises(SystemExit):
        train.main()
    assert "--experts must be at least 2" in capsys.readouterr().err


@pytest.mark.thorough
def test_scanned_model_trains_on_a_mesh_as_on_one_device_and_gathers_nothing():
    with jax.default_device(jax.devices("cpu")[0]):
        sharded, whole = (scaling.train_on(jax.devices("cpu")[:count], 3) for count in (8, 1))
    np.testing.assert_allclose(sharded.losses, whole.losses, rtol=1e-2)
    assert sharded.losses[-1] < sharded.losses[0]
    assert set(re.findall(r" (all-\w+|all-to-all|collective-permute)(?:-start)?\(", sharded.program)) == {"all-reduce"}


@pytest.mark.gpu("hopper")
def test_scanned_model_runs_its_forward_kernel_once():
    def train_and_check():
        losses = scaling.train_on(jax.devices()[:1], 40).losses
        assert np.mean(losses[-5:]) < 0.7 * losses[0]

    counts = launches(train_and_check)
    assert counts["hopper_attention_forward"] == counts["hopper_attention_backward"] == 40 * 4


@pytest.mark.gpu("hopper")
def test_demo_trains_on_the_kernels_as_it_does_on_xla():
    ours, theirs = train.train(300, products=True), train.train(300, "xla")
    for kernel in ("attention_forward", "matmul"):
        assert [train.implementation_in(run.program, kernel) for run in (ours, theirs)] == ["hopper", "xla"]
    np.testing.assert_allclose(ours.losses[:20], theirs.losses[:20], rtol=5e-3)
    # Later the runs drift apart step by step, as any two roundings do, but fall together.
    np.testing.assert_allclose(*(np.reshape(run.losses, (-1, 50)).mean(1) for run in (ours, theirs)), rtol=5e-2)
    # One layer and no sample, to compile little. A named implementation raises an error rather than fall back.
    config = dataclasses.replace(train.configure("hopper", products=False, experts=4), layers=1)
    losses = train.fit(config, train.initial_params(config), 40, print).losses
    assert np.mean(losses[-5:]) < 0.7 * losses[0]


@pytest.mark.thorough
def test_demo_learns_in_float8():
    configs = (train.configure(None, products=True, float8=float8) for float8 in (False, True))
    wide, narrow = (train.fit(x, train.initial_params(x), 40, print).losses for x in configs)
    assert 0 < abs(narrow[0] / wide[0] - 1) < 0.02 and np.mean(narrow[-5:]) < 0.7 * narrow[0]


def downloaded(example, *arguments):
    """An example's module, and what its `load` gives."""
    hub, module = pytest.importorskip("huggingface_hub"), importlib.import_module(f"examples.{example}")
    try:
        return module, module.load(*arguments)
    except (hub.errors.LocalEntryNotFoundError, hub.errors.HfHubHTTPError) as error:
        pytest.skip(f"the checkpoint cannot be downloaded: {type(error).__name__}")


def test_t5_with_a_score_mod_translates_and_matches_a_dense_bias():
    t5, loaded = downloaded("t5", "google-t5/t5-small")
    with jax.default_matmul_precision("highest"):
        answer, difference = t5.translate(*loaded, "translate English to German: The house is wonderful.", 8)
    assert answer == "Das Haus ist wunderbar." and difference < 1e-3


def test_gpt2_with_a_paged_cache_gives_the_greedy_tokens_of_no_cache():
    _, (config, params, tokenizer) = downloaded("gpt2", "distilbert/distilgpt2", jax_hopper.attention)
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
