"""FlexAttention as a baseline. PyTorch pins another Triton than ours, so it runs in a process of its own."""

import os
import shlex
import subprocess
import threading
import weakref
from pathlib import Path
from typing import Any, Self

from benchmarks.attention_workloads import Workload

FLEX = "FlexAttention"
PYTHON_VARIABLE = "TORCH_PYTHON"

# PyTorch chooses its tiles by timing them, which another process on the GPU would spoil.
_tuning = threading.Lock()


def is_available() -> bool:
    return bool(os.environ.get(PYTHON_VARIABLE))


class Program:
    """Forward and backward. It is called, and waited for, like a compiled JAX program, but has its own arguments."""

    def __init__(self, workload: Workload) -> None:
        sizes = map(str, (workload.batch, workload.length, workload.heads, workload.size))
        command = [*shlex.split(os.environ[PYTHON_VARIABLE]), "-m", "benchmarks.flex_server", workload.mods, *sizes]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        with _tuning:
            self._process = subprocess.Popen(command, cwd=Path(__file__).parent.parent, **pipes)
            weakref.finalize(self, self._process.communicate)
            self._answer()

    def __call__(self, *_: Any) -> Self:
        print("call", file=self._process.stdin)
        return self

    def block_until_ready(self) -> Self:
        print("wait", file=self._process.stdin)
        self._answer()
        return self

    def _answer(self) -> None:
        if not self._process.stdout.readline():
            raise ChildProcessError(f"{FLEX}'s process ended with status {self._process.wait()}")
