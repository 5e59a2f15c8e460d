"""The corners, the sweep and the derivatives, run from end to end at tiny sizes."""

import dataclasses
import importlib.machinery
import re
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_hopper
from benchmarks import attention, corners, decode, decode_workloads, derivatives, looping, report, suites, sweep, timing
from benchmarks.attention_implementations import PLAIN, beside_jax_nn
from benchmarks.decode_workloads import FA3_DEFAULT, FA3_SPLIT
from benchmarks.matmul_workloads import CUBLAS, XLA, by_default
from benchmarks.record import BOTH, FORWARD, OURS, Record
from benchmarks.summaries import times
from tests.accuracy import assert_close
from tests.toolchain import h100

SHAPE = sweep.Shape("tiny", 12, 4, 2, 8, batch=2, dtype=jnp.float32, passes=(FORWARD,), calls=4, seed=7)


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Each program runs once. Ours takes a second, and each later one a second more."""

    def median_seconds(calls):
        jax.block_until_ready([call() for call in calls.values()])
        return {name: 1.0 + index for index, name in enumerate(calls)}

    monkeypatch.setattr(timing, "median_seconds", median_seconds)


def replace_attention(monkeypatch, change):
    """Changes the timed call's output and not the reference's."""
    attend = jax_hopper.attention

    def changed(*arrays, implementation, **options):
        output = attend(*arrays, implementation=implementation, **options)
        return output if implementation == "xla" else change(output)

    monkeypatch.setattr(jax_hopper, "attention", changed)


def test_a_seed_gives_the_same_shapes_each_time_and_they_cover_every_axis():
    shapes = sweep.shapes(3)
    assert shapes == sweep.shapes(3) and len({x.name for x in shapes}) == sweep.COUNT >= 60
    assert not {x.name.partition(":")[2] for x in shapes} & {x.name.partition(":")[2] for x in sweep.shapes(4)}
    for field in ("causal", "padded", "window", "mean_document", "causal_as_mask"):
        assert {bool(getattr(x, field)) for x in shapes} == {False, True}, field
    assert {x.passes for x in shapes} == {(FORWARD,), (BOTH,)} and len({x.dtype for x in shapes}) == 3
    assert {np.sign(x.keys - x.length) for x in shapes} == {-1, 0, 1}
    assert {x.heads == x.key_heads for x in shapes} == {False, True}
    assert all(x.batch * x.heads * x.length * x.keys <= 2**28 and x.calls >= 8 for x in shapes)


@pytest.mark.parametrize(
    ("mask", "pairs"),
    [
        ({"key_length": 5}, 2 * 12 * 5),
        ({"key_length": 20, "causal": True}, 2 * sum(range(9, 21))),
        ({"key_length": 20, "padded": True}, 12 * (19 + 17)),
        ({"causal": True, "window": 3}, 2 * (1 + 2 + 10 * 3)),
    ],
)
def test_baselines_get_the_same_mask_and_only_its_pairs_count(mask, pairs):
    shape = dataclasses.replace(SHAPE, **mask)
    own, primals = beside_jax_nn(shape), shape.primals()
    with jax.default_matmul_precision("highest"):
        assert_close(*(jax.jit(own[name].forward)(primals, own[name].extras()) for name in (XLA, OURS)))
    assert shape.forward_flops() == pairs * 4 * 4 * 8


def test_a_sweep_repeats_each_call_and_goes_on_past_refusals_and_failures(monkeypatch):
    runs = []

    def counted(output):
        jax.debug.callback(lambda: runs.append(None))
        return output * (2 if output.shape[0] == 3 else 1)

    replace_attention(monkeypatch, counted)
    wrong = dataclasses.replace(SHAPE, name="wrong", batch=3, calls=1)
    rows = sweep.measure([dataclasses.replace(SHAPE, key_length=20, padded=True, passes=(BOTH,)), wrong, SHAPE])
    first = next(rows)
    # Once to see that it runs, once for the check, and once on the clock.
    assert len(runs) == 3 * SHAPE.calls
    assert times.microseconds(first) == pytest.approx({OURS: 1e6 / SHAPE.calls, CUBLAS: 2e6 / SHAPE.calls})
    assert (first["seed"], list(first["refusals"]), next(rows)["pass"]) == (7, ["cuDNN"], FORWARD)
    with pytest.raises(RuntimeError, match="wrong: wrong results"):
        next(rows)


def test_xla_moves_no_work_out_of_the_loop_on_an_h100(offline):
    def product(a, b):
        return jnp.einsum("tnd,snd->nts", a, b).transpose(1, 2, 0)

    operand = jax.ShapeDtypeStruct((64, 4, 32), jnp.bfloat16)
    entry = h100.compiled(looping.repeated(product, 8), operand, operand).as_text().partition("\nENTRY")[2]
    # All that may run outside is the kernel with no operands that zeroes the first result.
    assert " while(" in entry and re.findall(r" (?:fusion|custom-call)\(([^)]*)\)", entry) == [""]


def test_a_baseline_that_fails_when_it_runs_is_left_out():
    def exhausted(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")

    programs = attention.Programs(beside_jax_nn(SHAPE)[XLA], (FORWARD,))
    programs.passes[FORWARD] = exhausted
    assert programs.calls() == {} and "RESOURCE_EXHAUSTED" in programs.failures[FORWARD]


@pytest.mark.thorough
def test_corners_of_each_kind_are_timed_for_one_call(monkeypatch):
    splits = []

    def flash3(query, key, value, cache_seqlens, is_causal, num_splits="default"):
        splits.append(num_splits)
        return query

    module = types.SimpleNamespace(__spec__=importlib.machinery.ModuleSpec("", None), flash_mha_with_kvcache=flash3)
    monkeypatch.setitem(sys.modules, "flash_attn3_jax", module)
    monkeypatch.setattr(decode, "copy_bandwidth", lambda: 1.0)
    monkeypatch.setattr(decode_workloads.Workload, "layers", 1)
    monkeypatch.setattr(decode_workloads.Workload, "steps", 2)
    layer = dataclasses.replace(corners.WORKLOADS[0], length=8, size=8, value_size=8)
    rows = list(corners.measure([layer, decode_workloads.Workload(1, 32, 17), by_default("", 1, 16, 16, 4)]))
    assert splits == ["default", 2, 4, 8, 16, 32]
    assert [times.microseconds(row)[OURS] for row in rows] == pytest.approx([1e6, 1e6 / 2, 1e6 / 4])
    assert times.speedups(rows[0])[XLA] == pytest.approx(2)
    assert [times.speedups(row) for row in rows[1:]] == [{FA3_DEFAULT: 2, FA3_SPLIT: 3}, {XLA: 2, CUBLAS: 3}]


@pytest.mark.parametrize("workload", derivatives.WORKLOADS[-2:], ids=lambda workload: workload.name)
@pytest.mark.thorough
def test_derivatives_are_checked_and_timed_beside_the_forward_call(workload):
    [row] = derivatives.measure([dataclasses.replace(workload, length=16, batch=1, heads=2, key_heads=2)])
    assert times.speedups(row) == pytest.approx({PLAIN: 2}) and 0 < row["relative_error"] < 2e-2
    run = Record("H100", {}, {"derivatives": [row]})
    assert f"| {workload.name} | 1000.00 | 2000.00 | 0.50 | 0.01 |" in suites.tables(run)["derivatives: costs"]
    assert "Not judged" in report.text(run)


def test_a_wrong_tangent_beside_a_right_output_is_refused(monkeypatch):
    replace_attention(monkeypatch, jax.lax.stop_gradient)
    with pytest.raises(RuntimeError, match=r"wrong results, with relative errors of \[0\.00\d+, 1\.0\]"):
        list(derivatives.measure([dataclasses.replace(derivatives.TANGENTS[0], length=16, batch=1)]))
