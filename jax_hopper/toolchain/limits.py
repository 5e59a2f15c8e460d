"""Checks, made while lowering, that a GPU can run a kernel. Each error gives what is needed and what there is."""

import re
from collections.abc import Sequence

from jax_hopper.toolchain import architectures
from jax_hopper.toolchain.architectures import Feature
from jax_hopper.toolchain.errors import ToolchainError
from jax_hopper.toolchain.target import Target

# The same on every architecture.
_MOST_BLOCKS = (2**31 - 1, 65535, 65535)
_MOST_THREADS = 1024
_LONGEST_AXIS = 2**31 - 1  # Of a tensor descriptor.
_MOST_TENSOR_MEMORY_COLUMNS = 512


def check_features(kernel: str, text: str, target: Target) -> None:
    """`text` is anything that shows what the kernel uses. The rarest feature is named, as it says most of the GPU."""
    for feature in reversed(Feature):
        if not target.has(feature) and re.search(feature.pattern, text):
            raise ToolchainError(
                f"Kernel {kernel} uses {feature.title}, which {target.name} ({target.architecture.gpus}) lacks.",
                f"Write it without that for this GPU, or run it on {architectures.those_with(feature)}.",
            )


def check_grid(kernel: str, grid: Sequence[int], cluster: int) -> None:
    for axis, blocks, most in zip("xyz", (grid[0] * cluster, *grid[1:]), _MOST_BLOCKS, strict=True):
        if not 0 < blocks <= most:
            raise ToolchainError(
                f"Kernel {kernel} was given {blocks} blocks along {axis}, but CUDA takes 1 to {most}.",
                "Skip the call when there is no work."
                if blocks <= 0
                else "Use larger tiles, or fold this axis into x.",
            )


def check_descriptor(kernel: str, shape: Sequence[int]) -> None:
    if max(shape) > _LONGEST_AXIS:
        raise ToolchainError(
            f"Kernel {kernel} was given a descriptor of shape {shape}, but an axis has up to {_LONGEST_AXIS} elements.",
            "Split the array, or describe it with more axes.",
        )


def check_threads(kernel: str, warps: int) -> None:
    if 32 * warps > _MOST_THREADS:
        raise ToolchainError(
            f"Kernel {kernel} needs {32 * warps} threads ({warps} warps), but a block has up to {_MOST_THREADS}.",
            "Lower num_warps.",
        )


def check_memory(kernel: str, shared_bytes: int, tensor_columns: int, target: Target) -> None:
    for needed, most, unit in (
        (shared_bytes, target.shared_memory, "bytes of shared memory"),
        (tensor_columns, _MOST_TENSOR_MEMORY_COLUMNS, "columns of tensor memory"),
    ):
        if needed > most:
            raise ToolchainError(
                f"Kernel {kernel} needs {needed} {unit}, but {target.name} gives a block {most}.",
                "Use smaller tiles or fewer stages.",
            )
