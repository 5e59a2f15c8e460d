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
    "--print-limit=0",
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
_COUNT = re.compile(r"^=+ (?:ERROR|RACECHECK) SUMMARY: (\d+) (?:error|hazard)", re.MULTILINE)
_RACE = re.compile(r"Race reported between .*(?:\n=+ +and .*)+")


class Report(NamedTuple):
    status: int
    # Two files, since in one a line of the program's may land in the middle of a report.
    printed: Path
    found: Path

    @property
    def text(self):
        return "\n".join(path.read_text(errors="replace") for path in (self.printed, self.found) if path.exists())

    @property
    def is_clean(self):
        """The tool only warns when it has lost track of something."""
        is_complete = self.status == 0 and "\nall right\n" in self.text and "= Warning" not in self.text
        return is_complete and _COUNT.findall(self.text) == [str(self._races_over_roles())]

    def _races_over_roles(self):
        """These are false. Triton writes the workers' roles, all warps pass a barrier, and then the workers read."""
        roles = set(re.findall(r"^role (\S+)$", self.text, re.MULTILINE))
        reads = (set(re.findall(r"Read access at (\S+)", race)) for race in _RACE.findall(self.text))
        return sum(bool(places) and places <= roles for places in reads)

    def __str__(self):
        return f"Exit status {self.status}. From {self.printed} and {self.found}:\n{self.text}"


def executable():
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    found = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=f"{home}/bin")
    if found is None:
        pytest.fail(
            f"compute-sanitizer is neither on PATH nor in {home}/bin. Install the CUDA toolkit, and set CUDA_HOME.",
            pytrace=False,
        )
    return found


def run(tool, module, argument, directory, flags=()):
    printed, found = (directory / f"{tool}-{argument}.{kind}.txt" for kind in ("printed", "found"))
    environment = os.environ | {
        # Each array is then an allocation of its own, whose bounds the tool knows. Under "platform" it misses overruns.
        "XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_enable_command_buffer=",
    }
    program = [sys.executable, "-m", module, *flags, argument]
    # The tool expands a percent sign in a file's name.
    command = [executable(), f"--tool={tool}", "--log-file", str(found).replace("%", "%%"), *_OPTIONS, *program]
    with printed.open("a") as log:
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
    return Report(process.wait(), printed, found)
