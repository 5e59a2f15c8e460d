"""The GPU that a function is being lowered for."""

import dataclasses
import os
import re
from collections.abc import Sequence
from typing import Any

import jax

from jax_hopper.toolchain import architectures, driver
from jax_hopper.toolchain.architectures import ARCHITECTURES, Feature
from jax_hopper.toolchain.errors import ToolchainError

VARIABLE = "JAX_HOPPER_TARGET"

# A kernel is right on any number of them, so this guess affects speed only. It is that of SXM Hopper parts.
_ASSUMED_MULTIPROCESSORS = 132


@dataclasses.dataclass(frozen=True)
class Target:
    capability: int
    multiprocessors: int = _ASSUMED_MULTIPROCESSORS
    # Of an attached GPU: the CUDA version of its driver, and the driver's number for it.
    cuda: driver.Version | None = None
    ordinal: int | None = None

    @property
    def name(self) -> str:
        return architectures.name(self.capability)

    @property
    def architecture(self) -> architectures.Architecture:
        if self.capability not in ARCHITECTURES:
            raise ToolchainError(
                f"This version of jax_hopper does not know what {self.name} can do.",
                f"Upgrade it, or use one of {', '.join(map(architectures.name, ARCHITECTURES))}.",
            )
        return ARCHITECTURES[self.capability]

    def has(self, feature: Feature) -> bool:
        return feature in self.architecture.features

    @property
    def shared_memory(self) -> int:
        """Bytes that one block may use."""
        return 1024 * self.architecture.shared_kibibytes


def parse(name: str) -> Target:
    match = re.fullmatch(r"sm_(\d{2,3})(a?)", name)
    if not match or (match[2] and int(match[1]) < 90):
        raise ToolchainError(
            f"{VARIABLE}={name!r} names no NVIDIA architecture.", "Use a name such as sm_90a or sm_80."
        )
    return Target(int(match[1]))


def resolve(devices: Sequence[Any] | None = None, capability: int | None = None) -> Target:
    """The target of `devices` if they are GPUs, else that of the attached GPUs, else the one that is named.

    `capability` names one as the environment does, and comes before it.
    """
    named = parse(name) if (name := os.environ.get(VARIABLE)) else None
    source, named = (VARIABLE, named) if capability is None else ("compute_capability", Target(capability))
    gpus = [device for device in devices or () if device.platform == "gpu"] or _attached_gpus()
    if not gpus:
        if named is None:
            raise ToolchainError(
                "Lowering for CUDA needs to know the GPU, and none is attached.", f"Name it, as in {VARIABLE}=sm_90a."
            )
        return named
    capabilities = sorted({int(gpu.compute_capability.replace(".", "")) for gpu in gpus})
    if len(capabilities) > 1:
        raise ToolchainError(
            f"One program cannot serve GPUs of different architectures ({[Target(c).name for c in capabilities]}).",
            "Place its arrays on one kind, or choose one kind with CUDA_VISIBLE_DEVICES.",
        )
    found = Target(capabilities[0], getattr(gpus[0], "core_count", _ASSUMED_MULTIPROCESSORS))
    if named is not None and named.capability != found.capability:
        raise ToolchainError(
            f"{source} names {named.name}, but the attached GPU is {found.name} and could not run that code.",
            f"Leave {source} unset, or set JAX_PLATFORMS=cpu to lower for another machine.",
        )
    # Devices of another process, or of a mere topology, tell nothing of this machine's driver.
    own = next((gpu for gpu in _attached_gpus() if gpu in gpus), None)
    return found if own is None else dataclasses.replace(found, cuda=driver.version(), ordinal=own.local_hardware_id)


def _attached_gpus() -> list[Any]:
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:
        return []
