"""A check of a node cannot pass without a GPU, or wait for ever."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# The first process sees a GPU, and its workers do not.
CONFTEST = """
import os
from tests.node import plugin
plugin._why_unfit = lambda: "it is lost" if "PYTEST_XDIST_WORKER" in os.environ else None
"""
TESTS = """
import pytest, time

@pytest.mark.gpu
@pytest.mark.skip
def test_that_would_skip(): ...

def test_that_hangs(): time.sleep(600)
"""


def run(*command):
    environment = {name: x for name, x in os.environ.items() if not name.startswith("PYTEST_")}
    environment |= {"JAX_PLATFORMS": "cpu", "COLUMNS": "400"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=120)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize("target", ["check", pytest.param("check-long", marks=pytest.mark.thorough)])
def test_without_a_gpu_it_fails_with_the_reason_and_runs_nothing(target):
    status, printed = run("make", target, f"PYTHON={sys.executable}")
    assert status and "No usable Hopper GPU: needs an NVIDIA GPU, and JAX sees none" in printed
    assert "passed" not in printed and "skipped" not in printed


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["test_that_would_skip", "test_that_hangs"])
def test_lost_gpu_and_hang_fail_the_test_by_name(name, tmp_path):
    (tmp_path / "conftest.py").write_text(CONFTEST)
    (tmp_path / "test_planted.py").write_text(TESTS)
    options = ["-p", "tests.node.plugin", "-n1", "--dist=loadgroup", "--hang-seconds=3", "-k", name]
    status, printed = run(sys.executable, "-m", "pytest", *options, tmp_path)
    assert status == 1 and f"test_planted.py::{name}" in printed.partition("short test summary")[2], printed
