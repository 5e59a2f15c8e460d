"""Whether the packages that build and launch kernels are installed, in versions that work together."""

import functools
import importlib
import os
from typing import Any

from jax_hopper.toolchain.errors import ToolchainError

REMEDY = 'On Linux, run: pip install "jax[cuda13]" "triton==3.9.*" "jax-triton==0.4.1"'


def check() -> None:
    """If it does not raise, kernels can be built and the rest of the toolchain may be imported."""
    if cause := why_unavailable():
        raise ToolchainError(cause, REMEDY)


@functools.cache
def why_unavailable() -> str | None:
    # Triton comes first, because jax-triton answers an older one by silently stubbing out the NVIDIA backend.
    for module, title, wanted in (("triton", "Triton", "3.9"), ("jax_triton", "jax-triton", "0.4.1")):
        try:
            version = str(_import(module).__version__)
        except Exception as error:
            is_absent = isinstance(error, ModuleNotFoundError) and error.name == module
            trouble = "is not installed" if is_absent else f"cannot be imported ({type(error).__name__}: {error})"
            return f"{title} {trouble}, and {wanted} is needed."
        if not f"{version.split('+')[0]}.".startswith(f"{wanted}."):
            return f"{title} {version} is installed, but {wanted} is needed."
    if not hasattr(importlib.import_module("jaxlib.gpu_triton"), "TritonKernel"):
        return "JAX's CUDA plugin, which launches kernels, is not installed or does not match jaxlib."
    return None


def _import(module: str) -> Any:
    """Importing jax-triton deletes TRITON_CACHE_DIR, which other users of Triton still need."""
    cache_directory = os.environ.get("TRITON_CACHE_DIR")
    try:
        return importlib.import_module(module)
    finally:
        if cache_directory is not None:
            os.environ["TRITON_CACHE_DIR"] = cache_directory
