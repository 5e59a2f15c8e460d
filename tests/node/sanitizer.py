"""Runs a module under one of compute-sanitizer's tools."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

TOOLS = ("racecheck", "memcheck", "synccheck")
# Only kernels with one of these in their names are checked, which leaves out XLA's.
NAME_PARTS = ("attention", "matmul")

_SECONDS = 420
_OPTIONS = [
    *(f"--kernel-name=kns={part}" for part in NAME_PARTS),
    "--error-exitcode=1",
    "--target-processes=application-only",
    "--show-backtrace=device",
    # XLA probes the driver with calls that may fail.
    "--report-api-errors=no",
    # Otherwise an overrun could land in the next array.
    "--padding=65536",
    # Later calls still run after a fault.
    "--destroy-on-device-error=kernel",
    # Room for every `mbarrier` of a block, and ports for all the runs that are under way at once.
    "--num-cuda-barriers=128",
    "--max-connections=64",
]
_ALL_CLEAR = re.compile(r"^=+ (ERROR SUMMARY: 0 errors|RACECHECK SUMMARY: 0 hazards)", re.MULTILINE)


class Report(NamedTuple):
    status: int
    path: Path  # Holds what the tool and the program printed.

    @property
    def text(self):
        return self.path.read_text(errors="replace")

    @property
    def is_clean(self):
        """The tool warns, and yet succeeds, when it has lost track of something."""
        return self.status == 0 and bool(_ALL_CLEAR.search(self.text)) and "= Warning" not in self.text

    def __str__(self):
        return f"Exit status {self.status}. From {self.path}:\n{self.text}"


def executable():
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    found = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=f"{home}/bin")
    if found is None:
        pytest.fail(
            f"compute-sanitizer is neither on PATH nor in {home}/bin. Install the CUDA toolkit, and set CUDA_HOME.",
            pytrace=False,
        )
    return found


def run(tool, module, argument, directory):
    path = directory / f"{tool}-{argument}.txt"
    environment = os.environ | {
        # Each array is then an allocation of its own, whose bounds the tool knows.
        "XLA_PYTHON_CLIENT_ALLOCATOR": "platform",
        "XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_enable_command_buffer=",
    }
    command = [executable(), f"--tool={tool}", *_OPTIONS, sys.executable, "-m", module, argument]
    with path.open("a") as log:
        process = subprocess.Popen(
            command, stdout=log, stderr=log, cwd=Path(__file__).parents[2], env=environment, start_new_session=True
        )
        try:
            process.wait(_SECONDS)
        except subprocess.TimeoutExpired:
            log.write(f"Stopped after {_SECONDS} s.\n")
        finally:
            # The program is the tool's child, and would outlive it.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return Report(process.wait(), path)
