"""The serving suite, run from end to end at a tiny size."""

import dataclasses

import pytest

import jax_hopper
from benchmarks import serving, suites
from benchmarks.record import OURS, Record
from jax_hopper.ops import dispatch
from tests.benchmark.test_suites import clock  # noqa: F401

TINY = [dataclasses.replace(x, steps=2, chunk=min(x.chunk, 5), capacity=64, calls=2) for x in serving.WORKLOADS]


def test_each_workload_is_timed_for_one_call_beside_its_baseline(monkeypatch):
    # No kernel runs on a CPU, and XLA refuses to be batch-invariant.
    request = dispatch.request
    monkeypatch.setattr(dispatch, "request", lambda function, implementation, _: request(function, implementation))
    rows = list(serving.measure(TINY))
    baselines = serving.TWO_CALLS, *[serving.SMALL_POOL] * 2, *[serving.DEFAULT] * 3, *[serving.WIDE_PAGES] * 4
    assert [row["microseconds"] for row in rows] == [{OURS: 5e5, name: 1e6} for name in baselines]
    assert suites.tables(Record("H100", {}, {"serving": rows}))["serving: times"].count("It is met.") == 4


@pytest.mark.parametrize(("function", "workload"), [("ragged_paged_attention", TINY[0]), ("append_pages", TINY[1])])
def test_a_wrong_result_is_refused(function, workload, monkeypatch):
    monkeypatch.setattr(jax_hopper, function, lambda first, *_: first)
    with pytest.raises(RuntimeError, match="wrong results"):
        list(serving.measure([workload]))
