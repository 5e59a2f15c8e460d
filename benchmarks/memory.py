"""Whether a program fits in the GPU's memory, known before it runs."""

from typing import Any

import jax

# Compiling with these is quick, and runs nothing on the GPU.
UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


def peak_bytes(compiled: Any) -> int:
    """Arguments, results and temporaries. A result that takes a donated argument's place counts once."""
    needs = compiled.memory_analysis()
    held = needs.argument_size_in_bytes + needs.output_size_in_bytes - needs.alias_size_in_bytes
    return held + needs.temp_size_in_bytes


def limit() -> int:
    return jax.devices()[0].memory_stats()["bytes_limit"]


def fits(lowered: Any) -> bool:
    try:
        return peak_bytes(lowered.compile(UNTUNED)) <= limit()
    except jax.errors.JaxRuntimeError as error:
        if is_exhausted(error):
            return False
        raise


def is_exhausted(error: Exception) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error)
