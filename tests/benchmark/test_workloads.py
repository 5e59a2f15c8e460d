"""The benchmarks' workloads, and the checks made before one is timed."""

import dataclasses
import functools
import re

import jax
import numpy as np
import pytest

from benchmarks import (
    attention,
    attention_implementations,
    matmul,
    matmul_workloads,
    memory,
    report,
    suites,
)
from benchmarks.attention_implementations import PLAIN, ours
from benchmarks.attention_workloads import LAYERS, OPTIONS, Workload
from benchmarks.record import OURS, Record
from tests.accuracy import assert_close, gradients
from tests.machine import thorough


def test_only_the_pairs_that_are_seen_count():
    workload = Workload("", 64, 2, 1, 8, value_size=16, batch=3, causal=True, window=9, mean_document=20)
    ids, distance = workload.segment_ids(), np.subtract.outer(np.arange(64), np.arange(64))
    seen = (ids[:, :, None] == ids[:, None]) & (distance >= 0) & (distance < 9)
    assert workload.forward_flops() == seen.sum() * 2 * 2 * (8 + 16)


@pytest.mark.parametrize("option", [*OPTIONS[2:5], *map(thorough, OPTIONS[:2])], ids=lambda option: option.name)
def test_each_option_is_checked_and_timed_beside_the_plain_call(option, monkeypatch):
    monkeypatch.setattr(attention, "ours", lambda workload, *_: ours(workload, "xla"))
    monkeypatch.setattr(attention_implementations, "ours", attention.ours)
    monkeypatch.setattr(attention.timing, "median_seconds", lambda calls: dict.fromkeys(calls, 1.0))
    [row] = attention.measure([dataclasses.replace(option, length=24, batch=2)])
    assert {OURS, PLAIN} <= row["tflops"].keys() and PLAIN not in row["peers"] and 0 < row["relative_error"] < 1e-2


@pytest.mark.parametrize("pattern", ["D=64 T=1024 causal", thorough("Packed"), thorough("gpt-oss"), "AlphaFold"])
def test_the_check_finds_its_sample_in_every_pass_and_argument(pattern, monkeypatch):
    monkeypatch.setattr(attention.timing, "median_seconds", lambda calls: dict.fromkeys(calls, 1.0))
    [workload] = suites.SUITES["attention"].matching(pattern)
    tiny = dataclasses.replace(workload, length=12, batch=2, heads=4, key_heads=2)
    rows = list(attention.measure([tiny], lambda x: {OURS: ours(x, None)}))
    assert len(rows) == (3 if tiny.is_in_grid else 1) and 0 < rows[0]["relative_error"] < 1e-2


@pytest.mark.parametrize("name", ["Gemma 2", "gpt-oss", "DeepSeek"])
@pytest.mark.thorough
def test_baseline_in_plain_jax_computes_the_layer(name):
    [layer] = [x for x in LAYERS if x.name == name]
    small = dataclasses.replace(layer, length=24, heads=4, key_heads=2, window=layer.window and 5, dtype=np.float32)
    small = dataclasses.replace(small, softcap=layer.softcap and 1.0)
    baseline, primals = dict(attention_implementations.baselines(small))["XLA"], small.primals()
    with jax.default_matmul_precision("highest"):
        got, want = (jax.jit(gradients(lambda x, f=f: f.attend(**x)))(primals) for f in (baseline, ours(small, "xla")))
    assert_close(got, want)


def test_a_tuned_baseline_counts_only_where_it_is_right_and_its_failure_stops_nothing(monkeypatch, capsys):
    def product(lhs, rhs, _, sizes):
        return jax.lax.ragged_dot(lhs, rhs, sizes, "highest")

    def broken(*_):
        raise ImportError("no such module")

    monkeypatch.setattr(memory, "UNTUNED", {})
    forward = next(x for x in matmul_workloads.WORKLOADS if x.forward_only)
    tiny = dataclasses.replace(
        forward,
        types=[jax.ShapeDtypeStruct(shape, np.float32) for shape in ((8, 4), (2, 4, 4), (8, 4))],
        sizes=np.array([3, 5], np.int32),
        programs={OURS: lambda *arrays: (product(*arrays),)},
        check=functools.partial(forward.check.func, 5),
    )
    bad = {"broken": broken, "wrong": lambda _, __, cotangent, ___: cotangent}
    rows = list(matmul.measure([dataclasses.replace(tiny, candidates=(x,)) for x in (bad, bad | {"right": product})]))
    assert [list(row["tflops"]) for row in rows] == [[OURS], [OURS, matmul_workloads.PALLAS]]
    assert rows[1]["tiles"] == ["right"] and rows[1]["relative_errors"][matmul_workloads.PALLAS] < 1e-5
    assert "wrong: ValueError: wrong results" in capsys.readouterr().err
    text = report.text(Record("H100", {}, {"matmul": rows[:1]}))
    assert "ragged_dot_mgpu refused forward: broken: ImportError: no such module" in text
    assert re.search(r"forward only \| \d+ \|  \|  \|", text)
