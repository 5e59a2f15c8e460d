"""What the machine under test can run, and the parameters that follow from it."""

import os
import subprocess
import tempfile

import jax
import pytest

from jax_hopper.toolchain import stack, target
from jax_hopper.toolchain.architectures import ARCHITECTURES, Feature

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"

HOPPER = pytest.param("hopper", marks=pytest.mark.gpu("hopper"))
PORTABLE = pytest.param("portable", marks=[pytest.mark.gpu, pytest.mark.interpreted])
KERNELS = [HOPPER, PORTABLE]
KERNELS_ON_GPU = [HOPPER, pytest.param("portable", marks=pytest.mark.gpu)]
# On a CPU, None takes the kernels' own route through JAX, with XLA as the innermost call.
IMPLEMENTATIONS = ["xla", None, *KERNELS]
ROUTES = [None, *KERNELS_ON_GPU]


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


def why_no_kernel(kernel="portable"):
    if jax.default_backend() != "gpu":
        return "needs an NVIDIA GPU, and JAX sees none"
    gpu = target.resolve()
    if gpu.capability not in ARCHITECTURES or not gpu.has(Feature.WGMMA if kernel == "hopper" else Feature.MMA):
        return f"the {kernel} kernel does not run on {gpu.name}"
    return stack.why_unavailable()


def needs_older_assembler():
    from jax_hopper.toolchain import assembler

    if not assembler._bundled("ptxas").release.startswith("12."):
        pytest.skip("this copy of Triton lacks its own assembler for CUDA 12")


def import_nnx():
    """It reads JAX's private names, so it can lag behind the newest JAX. That must not stop the kernels' tests."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def lower_for_cuda(function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",))


def disassemble(binary):
    from jax_hopper.toolchain import assembler

    with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as file:
        file.write(binary.cubin)
        return subprocess.check_output([assembler.TOOLS / "nvdisasm", "-c", "-ndf", file.name], text=True)
