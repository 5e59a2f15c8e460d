"""What a call is being lowered for, and a digest of all that decides its code there."""

import dataclasses
import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jax_hopper.toolchain import stack, target
from jax_hopper.toolchain.errors import ToolchainError

PACKAGE = Path(__file__).parents[2]


@dataclasses.dataclass(frozen=True)
class Platform:
    name: str
    devices: Sequence[Any] | None

    def fingerprint(self, call: Any) -> str:
        """The same in every process of a job, and wherever the package is installed."""
        return hashlib.sha256(repr((call, _source(), self._tools())).encode()).hexdigest()

    def _tools(self) -> Any:
        if self.name != "cuda" or stack.why_unavailable():
            return None
        from jax_hopper.toolchain import compiler

        try:
            gpu = target.resolve(self.devices)
            return compiler.tools(gpu), gpu.multiprocessors
        except ToolchainError as error:
            return str(error)


@functools.cache
def _source() -> str:
    """A version number would not tell two commits apart."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(PACKAGE.rglob("*.py")))).hexdigest()
