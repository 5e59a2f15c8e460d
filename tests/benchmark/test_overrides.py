"""Benchmark runs under `--config`."""

import dataclasses
import types

import jax
import pytest

import jax_hopper
from benchmarks import (
    child,
    machine,
    overrides,
    suites,
)
from benchmarks.__main__ import main
from benchmarks.llama import Ops
from benchmarks.record import OURS, Record
from jax_hopper.ops import tuning
from tests.benchmark.runs import TINY, made_up, slowed

KEY = "matmul.hopper.stages"


def active_config():
    """Reads this thread's overrides."""
    return dict(tuning.active()) or None


def test_a_config_reaches_compile_threads_and_does_not_outlast_its_run():
    with overrides.CompilePool(1) as pool:
        with overrides.applied({KEY: 2}):
            assert active_config() == pool.submit(active_config).result() == {KEY: 2}
        assert active_config() is pool.submit(active_config).result() is None


@pytest.mark.parametrize(
    ("suite", "pattern"),
    [
        ("attention", "D=64 T=1024$"),
        ("matmul", "Product: 4096"),
        ("decode", "B=1 S=2048"),
        ("scaling", "vmap: attention"),
        ("training", "Llama"),
    ],
)
def test_every_suite_traces_our_calls_under_the_config(suite, pattern, monkeypatch):
    seen = []

    def call(*_, **__):
        seen.append(active_config())
        raise RuntimeError("traced")

    def jit(function, **options):
        """Nothing is compiled, since the workloads are of real size."""
        lowered = types.SimpleNamespace(compile=lambda *_: None)

        def lower(*arguments):
            lowered.out_info = jax.eval_shape(function, *arguments)
            return lowered

        return types.SimpleNamespace(lower=lower)

    [workload] = suites.SUITES[suite].matching(pattern)
    if suite == "matmul":
        workload = dataclasses.replace(workload, programs={OURS: call})
    elif suite == "scaling":
        workload = dataclasses.replace(workload, ours=dataclasses.replace(workload.ours, function=call))
    elif suite == "training":
        workload = dataclasses.replace(TINY, implementations={OURS: Ops(call)})
    monkeypatch.setitem(suites.SUITES, suite, suites.SUITES[suite]._replace(workloads=[workload]))
    monkeypatch.setattr(jax_hopper, "attention", call)
    monkeypatch.setattr(f"benchmarks.{suite}.jax", types.SimpleNamespace(**vars(jax) | {"jit": jit}))
    monkeypatch.setattr("benchmarks.attention.baselines", lambda _: ())
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Restored afterwards, since training sets it.
    with pytest.raises(RuntimeError, match="traced"):
        list(suites.measure(suite, "", {KEY: 2}))
    assert seen and all(config == {KEY: 2} for config in seen)


def test_an_experiment_is_labelled_and_compared_but_never_saved(tmp_path, monkeypatch, capsys):
    def results(produce, *arguments):
        if produce is machine.empty_record:
            return [Record("H100", {"jax": "1"})]
        assert arguments == ("attention", "", {"matmul.hopper.stages": 2, "matmul.hopper.tile": (64, "n=8")}, None)
        return slowed("attention", "ViT", 0.5).suites["attention"]

    monkeypatch.setattr(child, "results", results)
    monkeypatch.chdir(tmp_path)
    made_up().save(path := tmp_path / "benchmark.json")
    before = path.read_bytes()
    assert (
        main(
            [
                "attention",
                "--config",
                "matmul.hopper.stages=2",
                "--config",
                "matmul.hopper.tile=64, 'n=8'",
                "--compare",
                path.name,
            ]
        )
        == 1
    )
    text = capsys.readouterr().out
    assert text.startswith("This is an experiment with matmul.hopper.stages=2, matmul.hopper.tile=(64, 'n=8'), not")
    assert "Regression: attention: ViT" in text and "Kept from" not in text
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["key"], "is not KEY=VALUE"),
        (["=2"], "is not KEY=VALUE"),
        (["key="], "not a Python literal"),
        (["key=word"], "not a Python literal"),
        (["unknown=2"], "must begin with one of"),
        (["key=2", "--output", "benchmark.json"], "not allowed with"),
        (["key=2", "--load", "benchmark.json"], "not allowed with"),
    ],
)
def test_bad_configs_are_refused(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["--config", *arguments])
    assert message in capsys.readouterr().err
