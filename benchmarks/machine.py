"""The GPU and the versions that a run depends on."""

import importlib.metadata
import platform
import re
import subprocess
import sys
from collections.abc import Iterator

import jax

import jax_hopper
from benchmarks.record import Record
from jax_hopper.toolchain import driver, stack, target

# Patterns, since some packages have the CUDA release in their names.
_PACKAGES = {
    "jax": "jax",
    "jaxlib": "jaxlib",
    "CUDA plugin": r"jax.cuda\d+.plugin",
    "Triton": "triton",
    "jax-triton": "jax.triton",
    "cuDNN": r"nvidia.cudnn.cu\d+",
    "cuBLAS": r"nvidia.cublas(.cu\d+)?",
    "FA3": "flash.attn3.jax",
    "Flax": "flax",
    "Optax": "optax",
}


def _driver() -> str:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        release = subprocess.check_output(query, text=True, timeout=30).split()[0]
    except (OSError, IndexError, subprocess.SubprocessError):
        release = "unknown"
    return f"{release} for CUDA {cuda[0]}.{cuda[1]}" if (cuda := driver.version()) else release


def versions() -> dict[str, str | None]:
    # In the order of the path, so that the first is the one that is imported.
    installed = [(x.name or "", x.version) for x in importlib.metadata.distributions()]
    packages = {
        title: next((version for name, version in installed if re.fullmatch(pattern, name, re.IGNORECASE)), None)
        for title, pattern in _PACKAGES.items()
    }
    return {"driver": _driver(), "Python": platform.python_version(), "jax_hopper": jax_hopper.__version__, **packages}


def _check_toolchain() -> None:
    stack.check()
    from jax_hopper.toolchain import assembler  # It imports Triton.

    assembler.check(target.resolve())


def empty_record() -> Iterator[Record]:
    """It takes hold of the GPU, so it is meant for a child process."""
    if jax.default_backend() != "gpu":
        sys.exit("The benchmark needs an NVIDIA GPU, and JAX sees none.")
    try:
        _check_toolchain()
    except jax_hopper.ToolchainError as error:
        # Each suite would compile its baselines for up to a minute before it found this.
        sys.exit(f"The kernels cannot run here: {error}")
    yield Record(jax.devices()[0].device_kind, versions())
