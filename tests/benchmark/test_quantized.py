"""The suite of quantised weights, run from end to end at a tiny size."""

import pytest

import jax_hopper
from benchmarks import quantized
from benchmarks.record import OURS


def test_each_form_is_checked_and_timed(monkeypatch):
    monkeypatch.setattr(quantized, "_FEWEST_WEIGHTS", 2**14)
    monkeypatch.setitem(quantized.PRODUCTS, OURS, jax_hopper.matmul)
    (row,) = quantized.measure([quantized.Workload(4, 256, 32)])
    assert len(row["seconds"]) == 6 and max(row["relative_errors"].values()) < 0.01
    monkeypatch.setitem(quantized.PRODUCTS, OURS, lambda x, w: 2 * jax_hopper.matmul(x, w))
    with pytest.raises(RuntimeError, match="wrong results from jax_hopper"):
        list(quantized.measure([quantized.Workload(4, 256, 32)]))
