"""What the CUDA driver says, through the probe in csrc/. Where that was not built, only its version is known."""

import ctypes
import functools
import importlib.util
from typing import Any

from jax_hopper.toolchain.errors import ToolchainError

LIBRARY = "libcuda.so.1"
_TEXT_BYTES = 256
_NUMBERS = ("major", "minor", "multiprocessors", "shared_memory", "threads", "grid_x", "grid_y", "grid_z")

# The first release of the driver for each major version of CUDA.
RELEASES = {12: 525, 13: 580}
UPGRADE = f"Upgrade the NVIDIA driver to release {RELEASES[13]} or later, which runs CUDA 13."

type Version = tuple[int, int]


class _Device(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char * _TEXT_BYTES), *((name, ctypes.c_int) for name in _NUMBERS))


@functools.cache
def probe() -> Any:
    """None if the package was installed with no C compiler."""
    spec = importlib.util.find_spec("jax_hopper.toolchain._probe")
    try:
        return ctypes.CDLL(spec.origin) if spec else None
    except OSError:
        return None


def version() -> Version | None:
    """The newest CUDA that the driver runs. None if there is no driver."""
    number = ctypes.c_int()
    if probe():
        _ask("version", ctypes.byref(number))
    else:
        try:
            ctypes.CDLL(LIBRARY).cuDriverGetVersion(ctypes.byref(number))
        except (OSError, AttributeError):
            return None
    return (number.value // 1000, number.value % 1000 // 10) if number.value else None


def devices() -> list[dict[str, Any]]:
    """Each one's name and limits. It needs the probe."""
    count = ctypes.c_int()
    fault = _ask("count", ctypes.byref(count))
    found = [_Device() for _ in range(count.value)]
    for ordinal, device in enumerate(found):
        fault = fault or _ask("device", ordinal, ctypes.byref(device))
    if fault:
        raise ToolchainError(
            f"The CUDA driver shows no GPU: {fault}.",
            "Check that nvidia-smi works, that CUDA_VISIBLE_DEVICES hides nothing, and that a container has the GPU.",
        )
    return [{"name": x.name.decode(), **{name: getattr(x, name) for name in _NUMBERS}} for x in found]


def why_not_loaded(cubin: bytes, kernel: str, ordinal: int) -> str | None:
    """The driver's own words, if it refuses the cubin. With no probe, nothing is known against it."""
    return _ask("load", ordinal, cubin, kernel.encode()) if probe() else None


def _ask(question: str, *arguments: Any) -> str | None:
    fault = ctypes.create_string_buffer(_TEXT_BYTES)
    failed = getattr(probe(), f"probe_{question}")(LIBRARY.encode(), *arguments, fault)
    return fault.value.decode(errors="replace") if failed else None
