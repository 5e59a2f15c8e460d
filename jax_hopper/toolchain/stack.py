"""Whether the packages that build and launch kernels are installed, in versions that work together."""

import functools
import importlib
import importlib.util
import os

_REMEDY = 'On Linux, run: pip install "jax[cuda13]" "triton==3.9.*" "jax-triton==0.4.1"'


@functools.cache
def why_unavailable() -> str | None:
    """None if kernels can be built, in which case the rest of the toolchain may be imported."""
    for module in ("triton", "jax_triton"):
        if importlib.util.find_spec(module) is None:
            return f"{module} is not installed. {_REMEDY}"
    # Checked first, because jax-triton answers an older Triton by silently stubbing out the NVIDIA backend.
    if not (version := importlib.import_module("triton").__version__).startswith("3.9."):
        return f"Triton {version} is installed, but 3.9 is needed. {_REMEDY}"
    if (version := _import_jax_triton()) != "0.4.1":
        return f"jax-triton {version} is installed, but 0.4.1 is needed. {_REMEDY}"
    if not hasattr(importlib.import_module("jaxlib.gpu_triton"), "TritonKernel"):
        return f"JAX's CUDA plugin, which launches kernels, is not installed. {_REMEDY}"
    return None


def _import_jax_triton() -> str:
    """Returns its version. The import deletes TRITON_CACHE_DIR, which other users of Triton still need."""
    cache_directory = os.environ.get("TRITON_CACHE_DIR")
    try:
        return str(importlib.import_module("jax_triton").__version__)
    finally:
        if cache_directory is not None:
            os.environ["TRITON_CACHE_DIR"] = cache_directory
