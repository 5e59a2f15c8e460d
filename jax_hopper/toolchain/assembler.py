"""PTX to machine code, by the `ptxas` inside the Triton wheel. No other `ptxas` on the machine is consulted."""

import dataclasses
import functools
import re
import subprocess
import tempfile
from pathlib import Path

import triton
from triton.backends.nvidia.compiler import ptx_get_version

from jax_hopper.toolchain.errors import ToolchainError
from jax_hopper.toolchain.target import Target

TOOLS = Path(triton.__file__).parent / "backends" / "nvidia" / "bin"


@dataclasses.dataclass(frozen=True)
class Assembler:
    path: Path
    release: str

    @property
    def ptx_version(self) -> int:
        return int(ptx_get_version(self.release))

    def assemble(self, ptx: str, target: Target) -> tuple[bytes, str]:
        """Returns the cubin, and the assembler's report on registers and spills."""
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "kernel.ptx").write_text(ptx)
            # Relative names keep the directory out of the cubin. Triton sets the allocation level too, for a ptxas bug.
            flags = ["-v", "--regAllocOptLevel=2", f"--gpu-name={target.name}", "kernel.ptx", "-o", "kernel.cubin"]
            report = _run(self.path, flags, directory)
            return Path(directory, "kernel.cubin").read_bytes(), report


@functools.cache
def bundled() -> Assembler:
    """The newer of Triton's two assemblers: those before 13.3 can miscompile `wgmma` with a register operand."""
    path = TOOLS / "ptxas-blackwell"
    banner = _run(path, ["--version"])
    if not (release := re.search(r"release (\d+\.\d+)", banner)):
        raise ToolchainError(f"{path} does not state its release: {banner!r}. Reinstall Triton.")
    return Assembler(path, release[1])


def _run(tool: Path, flags: list[str], directory: str | None = None) -> str:
    try:
        done = subprocess.run([tool, *flags], cwd=directory, capture_output=True, text=True, check=False)
    except OSError as error:
        raise ToolchainError(f"Triton's assembler cannot be started: {error}. Reinstall Triton.") from error
    if done.returncode:
        raise ToolchainError(f"{tool} {' '.join(flags)} ended with status {done.returncode}:\n{done.stderr}")
    return done.stdout + done.stderr
