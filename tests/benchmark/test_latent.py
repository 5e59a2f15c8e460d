"""The latent suite, run from end to end at a tiny size."""

import pytest

import jax_hopper
from benchmarks import decode, latent, suites
from benchmarks.record import OURS, Record
from tests.benchmark.test_suites import clock  # noqa: F401

TINY = latent.Workload(heads=4, page_size=8, batch=2, length=16, calls=2)


@pytest.fixture(autouse=True)
def bandwidth(monkeypatch):
    monkeypatch.setattr(decode, "copy_bandwidth", lambda: 1e5)


def test_a_row_has_the_time_and_the_work_of_one_call():
    [row] = latent.measure([TINY])
    assert row["microseconds"] == {OURS: 5e5, latent.XLA: 1e6}
    assert (row["bytes"], row["flops"]) == (32 * 1152, 32 * 4 * 2176)


def test_targets_are_a_share_of_a_copy_and_a_rate():
    row = {"microseconds": {OURS: 100, latent.XLA: 300}, "bytes": 285e6, "flops": 42e9, "copy_bytes_per_second": 3e12}
    rows = [row | {"workload": x.name} for x in (latent.FEW_HEADS, latent.MANY_HEADS)]
    few, many = suites.tables(Record("H100", {}, {"latent": rows}))["latent: targets"].splitlines()[2:]
    assert "0.950" in few and "yes" in few and "0.750" in many and "**no**" in many


def test_a_wrong_result_is_refused(monkeypatch):
    monkeypatch.setattr(jax_hopper, "paged_attention", lambda query, *_, value_size: query[..., :value_size])
    with pytest.raises(RuntimeError, match="wrong results"):
        list(latent.measure([TINY]))
