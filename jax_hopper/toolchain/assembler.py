"""PTX to machine code, by one of the two `ptxas` inside the Triton wheel. No other on the machine is consulted."""

import dataclasses
import functools
import re
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import triton
from triton.backends.nvidia.compiler import ptx_get_version

from jax_hopper.toolchain import driver
from jax_hopper.toolchain.errors import ToolchainError
from jax_hopper.toolchain.target import Target

TOOLS = Path(triton.__file__).parent / "backends" / "nvidia" / "bin"
_BY_CUDA = {12: "ptxas", 13: "ptxas-blackwell"}
_OLDEST_IN_CUDA_13 = 75
_CRASHES = (signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV)
_REINSTALL = 'Run: pip install --force-reinstall "triton==3.9.*"'


@dataclasses.dataclass(frozen=True)
class Assembler:
    path: Path
    release: str

    @property
    def ptx_version(self) -> int:
        return int(ptx_get_version(self.release))

    @property
    def is_suspect(self) -> bool:
        """Before 13.3, it can reuse the registers of an operand that a running `wgmma` has yet to read."""
        return self._is_before(13, 3)

    @property
    def drops_negations(self) -> bool:
        """Before 13.4, it makes `max(max(-x, y), z)` of 32-bit integers one instruction, without the sign."""
        return self._is_before(13, 4)

    def _is_before(self, *release: int) -> bool:
        return tuple(map(int, self.release.split("."))) < release

    def assemble(self, ptx: str, target: Target, flags: Sequence[str] = ()) -> tuple[bytes, str]:
        """Returns the cubin, and the assembler's report on registers and spills."""
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "kernel.ptx").write_text(ptx)
            # Relative names keep the directory out of the cubin. Triton sets the allocation level too, for a ptxas bug.
            own = ["-v", "--regAllocOptLevel=2", f"--gpu-name={target.name}", "kernel.ptx", "-o", "kernel.cubin"]
            done = _run(self.path, [*flags, *own], directory)
            if done.returncode:
                raise ToolchainError(
                    f"ptxas {self.release} cannot assemble this kernel for {target.name}:\n{done.stderr}",
                    "Change the kernel or its options, as that message says.",
                )
            return Path(directory, "kernel.cubin").read_bytes(), done.stdout + done.stderr

    def kernel_of(self, instructions: str, target: Target) -> str:
        """The PTX of a kernel named `trial`."""
        major, minor = divmod(self.ptx_version, 10)
        header = f".version {major}.{minor}\n.target {target.name}\n.address_size 64\n"
        return f"{header}.visible .entry trial() {{ {instructions} ret; }}\n"


def suited_to(target: Target) -> Assembler:
    """The newest whose cubins the driver can load. It loads those of any release within its own major version."""
    if target.cuda is not None and target.cuda[0] < min(_BY_CUDA):
        raise ToolchainError(
            f"The NVIDIA driver runs CUDA {target.cuda[0]}.{target.cuda[1]}, but kernels need CUDA 12.0 or later, "
            f"which is driver release {driver.RELEASES[12]}.",
            driver.UPGRADE,
        )
    is_old = target.capability < _OLDEST_IN_CUDA_13 or (target.cuda is not None and target.cuda[0] == 12)
    return _bundled(_BY_CUDA[12 if is_old else 13])


@functools.cache
def check(target: Target) -> None:
    """Raises unless the architecture is known, and its driver, if attached, loads what its assembler makes."""
    gpus, ptxas = target.architecture.gpus, suited_to(target)
    if target.ordinal is not None:
        cubin, _ = ptxas.assemble(ptxas.kernel_of("", target), target)
        if verdict := driver.why_not_loaded(cubin, "trial", target.ordinal):
            cuda = ".".join(map(str, target.cuda or ("unknown",)))
            raise ToolchainError(
                f"The driver, for CUDA {cuda}, will not load {target.name} ({gpus}) code from ptxas {ptxas.release}: "
                f"{verdict}.",
                f"{driver.UPGRADE} If it is that new, check that nvidia-smi shows the GPU in good order, "
                "with memory free.",
            )


@functools.cache
def _bundled(name: str) -> Assembler:
    done = _run(TOOLS / name, ["--version"])
    if not (release := re.search(r"release (\d+\.\d+)", done.stdout)):
        raise ToolchainError(f"{TOOLS / name} does not state its release: {done.stdout + done.stderr!r}.", _REINSTALL)
    return Assembler(TOOLS / name, release[1])


def _run(tool: Path, flags: list[str], directory: str | None = None) -> subprocess.CompletedProcess[str]:
    try:
        done = subprocess.run([tool, *flags], cwd=directory, capture_output=True, text=True, check=False)
    except OSError as error:
        raise ToolchainError(f"Triton's assembler cannot be started: {error}.", _REINSTALL) from error
    if (number := -done.returncode) > 0:
        raise ToolchainError(
            f"ptxas was ended by signal {number} ({signal.strsignal(number)}).",
            "That is a fault in the assembler itself. Other tiles or options may avoid it."
            if number in _CRASHES
            else "The machine or the job has most likely run out of memory or time. Give it more, and try again.",
        )
    return done
