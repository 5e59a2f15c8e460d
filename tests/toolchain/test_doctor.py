"""The doctor, as a user runs it."""

import json
import os
import subprocess
import sys

import pytest

from jax_hopper.doctor import report


def doctor(*flags, **variables):
    command = [sys.executable, "-m", "jax_hopper", "doctor", *flags]
    done = subprocess.run(command, env={**os.environ, **variables}, capture_output=True, text=True)
    assert "Traceback" not in done.stdout + done.stderr
    return done.returncode, done.stdout


@pytest.mark.gpu
def test_on_a_gpu_it_launches_both_ops_and_exits_0():
    status, printed = doctor("--json")
    found = json.loads(printed)
    assert (status, found["ok"], found["faults"]) == (0, True, [])
    assert [launch["op"] for launch in found["launches"]] == ["attention", "matmul"]
    assert found["target"].startswith("sm_") and found["assembler"]["release"] and found["driver"]["cuda"]


def test_on_a_cpu_it_reports_the_stack_and_each_fault_with_its_remedy(libraries, offline, tmp_path):
    (tmp_path / "ptxas").write_text("#!/bin/sh\necho release 11.8\n")
    (tmp_path / "ptxas").chmod(0o755)
    variables = {"PATH": tmp_path, "LD_LIBRARY_PATH": libraries, "JAX_HOPPER_CACHE_DIR": tmp_path / "ptxas" / "under"}
    status, printed = doctor("--json", JAX_PLATFORMS="cpu", **{name: str(x) for name, x in variables.items()})
    found = json.loads(printed)
    assert (status, found["ok"], found["driver"]) == (1, False, {"cuda": "13.0"})
    assert found["jaxlib_assembler"] == {"path": str(tmp_path / "ptxas"), "release": "11.8"}
    assert found["versions"]["triton"].startswith("3.9") and not found["cache"]["writable"]
    assert [(x["cause"], "JAX_PLATFORMS" in x["remedy"]) for x in found["faults"]] == [
        ("JAX runs on cpu, and not on a GPU.", True)
    ]


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        ("raise RuntimeError('jaxlib is too old')", "While importing JAX: RuntimeError: jaxlib is too old"),
        (
            "import os; print('ouch', flush=True); os.abort()",
            "ended with status -6 while importing JAX. Its last words: ouch",
        ),
    ],
)
def test_jax_that_fails_or_crashes_ends_in_a_remedy(broken, cause, tmp_path):
    (tmp_path / "jax.py").write_text(broken)
    status, printed = doctor(PYTHONPATH=os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")]))
    assert status == 1 and f"{cause}\nRemedy: " in printed and printed.endswith("Kernels do not run here.\n")


def test_trial_that_hangs_is_given_up(monkeypatch):
    monkeypatch.setattr(report, "_CHILD", [sys.executable, "-c", "import time; time.sleep(60)"])
    monkeypatch.setattr(report, "_PATIENCE_SECONDS", 0.2)
    found = report.examine()
    assert not found["ok"] and "did not finish" in found["faults"][0]["cause"]
