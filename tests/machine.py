"""What the machine under test can run, and the parameters that follow from it."""

import os

import jax
import pytest

from jax_hopper.toolchain import stack, target

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"

HOPPER = pytest.param("hopper", marks=pytest.mark.gpu("hopper"))
PORTABLE = pytest.param("portable", marks=[pytest.mark.gpu, pytest.mark.interpreted])
KERNELS = [HOPPER, PORTABLE]
KERNELS_ON_GPU = [HOPPER, pytest.param("portable", marks=pytest.mark.gpu)]
# On a CPU, None takes the kernels' own route through JAX, with XLA as the innermost call.
IMPLEMENTATIONS = ["xla", None, *KERNELS]


def why_no_kernel(kernel="portable"):
    if jax.default_backend() != "gpu":
        return "needs an NVIDIA GPU, and JAX sees none"
    gpu = target.resolve()
    if not (gpu.is_hopper if kernel == "hopper" else gpu.capability >= 80):
        return f"the {kernel} kernel does not run on {gpu.name}"
    return stack.why_unavailable()


def lower_for_cuda(function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",))
