"""The suite of score and mask functions, at tiny sizes."""

import dataclasses
import shlex
import sys

import jax
import numpy as np
import pytest

from benchmarks import flex, mod_functions, mods, timing
from benchmarks.attention_implementations import PLAIN, ours
from benchmarks.record import OURS
from tests.accuracy import assert_close

# Stands in for PyTorch's Python, and writes down its arguments and what it is asked.
SERVER = """
import sys
with open(sys.argv[1], "w", buffering=1) as log:
    print(*sys.argv[2:], file=log)
    print("ready", flush=True)
    for line in sys.stdin:
        log.write(line)
        if line != "call\\n":
            print(flush=True)
"""


def tiny(workload):
    return dataclasses.replace(workload, length=16, batch=2, heads=2, key_heads=2, size=8, value_size=8)


@pytest.fixture(autouse=True)
def one_call_each(monkeypatch):
    monkeypatch.setattr(
        timing, "median_seconds", lambda calls: {x: bool(jax.block_until_ready(calls[x]())) for x in calls}
    )


def test_flex_attention_is_called_and_waited_for_in_its_own_process(monkeypatch, tmp_path):
    monkeypatch.setenv(flex.PYTHON_VARIABLE, shlex.join([sys.executable, "-c", SERVER, str(tmp_path / "log")]))
    [row] = mods.measure([tiny(mods.LAYERS[2])])
    assert list(row["tflops"]) == [OURS, PLAIN, flex.FLEX] and 0 < row["relative_error"] < 1e-2
    lines = (tmp_path / "log").read_text().splitlines()
    assert lines == ["-m benchmarks.flex_server Relative bias 2 16 2 8", *["call", "wait"] * 2]


def test_a_python_without_pytorch_is_recorded_as_a_refusal(monkeypatch):
    monkeypatch.setenv(flex.PYTHON_VARIABLE, shlex.join([sys.executable, "-c", "import sys; sys.exit(3)"]))
    [row] = mods.measure([tiny(mods.LAYERS[1])])
    assert row["refusals"] == {flex.FLEX: "ChildProcessError: FlexAttention's process ended with status 3"}


@pytest.mark.parametrize("workload", [mods.CAUSAL[0], mods.WINDOW[0]], ids=lambda workload: workload.mods)
def test_a_function_does_the_work_of_its_plain_call(workload):
    workload = dataclasses.replace(tiny(workload), window=workload.window and 2, dtype=np.float32)
    own, plain = (ours(x, None).forward(x.primals(), {}) for x in (workload, dataclasses.replace(workload, mods=None)))
    assert_close(own, plain)


@pytest.mark.parametrize(("name", "length", "seen"), [("Neighbourhood", 32 * 32, 13 * 13), ("Sliding tile", 288, 54)])
def test_every_query_has_a_whole_neighbourhood(name, length, seen):
    mask = mod_functions.MODS[name].bound({}, length)["mask_mod"](0, 0, *np.ogrid[:length, :length])
    assert set(mask.sum(1)) == {seen}


def test_a_tenth_of_the_blocks_is_chosen():
    assert mods.CHOSEN[0].captured(("chosen",))["chosen"].mean() == pytest.approx(0.1, rel=1e-4)
