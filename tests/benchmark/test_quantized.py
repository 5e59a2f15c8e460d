"""The suites of quantised weights, of float8 and of attention in 8 bits, run from end to end at a tiny size."""

import pytest

import jax_hopper
from benchmarks import float8, quantized, quantized_attention
from benchmarks.record import OURS


def test_each_form_is_checked_and_timed(monkeypatch):
    monkeypatch.setattr(quantized, "_FEWEST_WEIGHTS", 2**14)
    monkeypatch.setitem(quantized.PRODUCTS, OURS, jax_hopper.matmul)
    (row,) = quantized.measure([quantized.Workload(4, 256, 32)])
    assert len(row["seconds"]) == 6 and max(row["relative_errors"].values()) < 0.01
    monkeypatch.setitem(quantized.PRODUCTS, OURS, lambda x, w: 2 * jax_hopper.matmul(x, w))
    with pytest.raises(RuntimeError, match="wrong results from jax_hopper"):
        list(quantized.measure([quantized.Workload(4, 256, 32)]))


def test_float8_is_checked_against_bfloat16_and_timed():
    rows = list(float8.measure([float8.Workload(kind, "tiny", (128, 256, 128), None) for kind in float8.TARGETS]))
    assert len(rows) == 3 and all(0.02 < row["relative_errors"][OURS] < 0.05 for row in rows)


@pytest.mark.parametrize(
    "workload", [quantized_attention.Float8(128, True, 32, 64, (), None), quantized_attention.Cache(2, 128, 3, None)]
)
def test_attention_in_8_bits_is_checked_against_bfloat16_and_timed(workload):
    (row,) = quantized_attention.measure([workload])
    assert len(row["seconds"]) == 3 and all(0.005 < x < 0.06 for x in row["relative_errors"].values())
