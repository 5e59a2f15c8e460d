"""The GPU that a function is being lowered for."""

import dataclasses
import os
import re
from collections.abc import Sequence
from typing import Any

import jax

from jax_hopper.toolchain.errors import ToolchainError

VARIABLE = "JAX_HOPPER_TARGET"

# Kernels hand out their work at run time, so this guess affects speed only. It is right for SXM Hopper parts.
_ASSUMED_MULTIPROCESSORS = 132


@dataclasses.dataclass(frozen=True)
class Target:
    capability: int
    multiprocessors: int = _ASSUMED_MULTIPROCESSORS

    @property
    def name(self) -> str:
        """The one spelling that both the PTX and the assembler are given."""
        return f"sm_{self.capability}{'a' if self.capability >= 90 else ''}"

    @property
    def is_hopper(self) -> bool:
        return self.capability == 90

    @property
    def shared_memory(self) -> int:
        """Bytes that one block may use."""
        kibibytes = {70: 96, 75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}
        return 1024 * kibibytes.get(self.capability, 99 if self.capability > 80 else 48)


def parse(name: str) -> Target:
    match = re.fullmatch(r"sm_(\d{2,3})(a?)", name)
    if not match or (match[2] and int(match[1]) < 90):
        raise ToolchainError(f"{VARIABLE}={name!r} names no NVIDIA architecture. Use a name such as sm_90a or sm_80.")
    return Target(int(match[1]))


def resolve(devices: Sequence[Any] | None = None) -> Target:
    """The target of `devices` if they are GPUs, else that of the attached GPUs, else the one in the environment."""
    named = parse(name) if (name := os.environ.get(VARIABLE)) else None
    gpus = [device for device in devices or () if device.platform == "gpu"] or _attached_gpus()
    if not gpus:
        if named is None:
            raise ToolchainError(
                f"Lowering for CUDA needs to know the GPU, and none is attached. Name it, as in {VARIABLE}=sm_90a."
            )
        return named
    capabilities = sorted({int(gpu.compute_capability.replace(".", "")) for gpu in gpus})
    if len(capabilities) > 1:
        raise ToolchainError(
            f"One program cannot serve GPUs of different architectures ({[Target(c).name for c in capabilities]}). "
            "Choose one kind with CUDA_VISIBLE_DEVICES."
        )
    found = Target(capabilities[0], getattr(gpus[0], "core_count", _ASSUMED_MULTIPROCESSORS))
    if named is not None and named.capability != found.capability:
        raise ToolchainError(
            f"{VARIABLE} names {named.name}, but the attached GPU is {found.name} and could not run that code. "
            f"Unset {VARIABLE}, or set JAX_PLATFORMS=cpu to lower for another machine."
        )
    return found


def _attached_gpus() -> list[Any]:
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:
        return []
