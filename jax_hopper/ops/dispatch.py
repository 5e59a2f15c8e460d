"""Which kernel, if any, serves a call on the backend that it is being lowered for."""

import functools
import importlib
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax

from jax_hopper.ops.transforms.platform import Platform
from jax_hopper.toolchain import stack, target
from jax_hopper.toolchain.architectures import Feature
from jax_hopper.toolchain.errors import ToolchainError

# For each value of `implementation`, the kernels to try, best first.
_KERNELS: dict[str | None, tuple[str, ...]] = {
    None: ("hopper", "portable"),
    "triton": ("hopper", "portable"),
    "hopper": ("hopper",),
    "portable": ("portable",),
    "xla": (),
}
_NEEDS = {
    "hopper": (Feature.WGMMA, "a Hopper GPU (sm_90a), and this one"),
    "portable": (Feature.MMA, "sm_80 or later, and this GPU"),
}


class Kernel(NamedTuple):
    name: str
    calls: Any  # The module that launches it.
    target: target.Target


def check(implementation: Any) -> None:
    if not isinstance(implementation, str | None) or implementation not in _KERNELS:
        raise ValueError(f"implementation must be one of {list(_KERNELS)}, got {implementation!r}.")


def choose(
    op: str,
    implementation: str | None,
    platform: Platform,
    *problem: Any,
    self_test: Callable[[Kernel], None] = lambda _: None,
) -> Kernel | None:
    """The first kernel in the package `op` that serves `problem`. None means XLA.

    `self_test` raises `ToolchainError` for a kernel that gives wrong results.
    """
    refusal: Exception
    try:
        _check_machine(platform)
    except ToolchainError as error:
        refusal = error
    else:
        # A target that is unknown or contradicted is a mistake to be mended, so it raises whatever was asked for.
        gpu = target.resolve(platform.devices)
        for name in _KERNELS[implementation]:
            try:
                self_test(kernel := _kernel(op, name, gpu, problem))
            except (ToolchainError, _UnsuitableError) as error:
                refusal = error
            else:
                return kernel
    _fall_back(op, implementation, refusal, platform.name in ("cuda", "rocm"))
    return None


def rule_out_kernels(op: str, implementation: str | None, reason: str) -> None:
    """For a call that is known while tracing to need XLA."""
    if implementation != "xla":
        _fall_back(op, implementation, _UnsuitableError(reason), jax.default_backend() == "gpu")


def why_types_suit_no_kernel(arrays: Iterable[jax.Array]) -> str | None:
    for array in map(jax.typeof, arrays):
        if any(map(jax.export.is_symbolic_dim, array.shape)):
            return "the kernels need every size to be known, and some are symbolic."
        if array.sharding.spec.reduced or array.sharding.spec.unreduced:
            return f"the kernels take no reduced or unreduced operands, got {array.str_short()}."
    return None


class _UnsuitableError(Exception):
    """The arguments are the cause, and not the machine."""


def _fall_back(op: str, implementation: str | None, refusal: Exception, is_on_gpu: bool) -> None:
    if implementation is not None:
        opening = f"implementation={implementation!r} cannot run:"
        if isinstance(refusal, ToolchainError):
            raise ToolchainError(f"{opening} {refusal.cause}", refusal.remedy) from None
        raise ValueError(f"{opening} {refusal}") from None
    if is_on_gpu:
        warn_of_fallback(op, str(refusal))


@functools.cache
def warn_of_fallback(op: str, reason: str) -> None:
    cost = ", which is slower and needs memory for all scores" if op == "attention" else ""
    warnings.warn(
        f'jax_hopper.{op} is running through XLA{cost}: {reason} Pass implementation="xla" to accept this silently.',
        RuntimeWarning,
        stacklevel=2,
    )


def _check_machine(platform: Platform) -> None:
    if platform.name != "cuda":
        raise ToolchainError(
            f"the kernels need an NVIDIA GPU, and this call is for {platform.name}.",
            "Leave implementation unset to run anywhere. python -m jax_hopper doctor says why JAX uses no GPU.",
        )
    stack.check()


def _kernel(op: str, name: str, gpu: target.Target, problem: tuple[Any, ...]) -> Kernel:
    from jax_hopper.toolchain import assembler

    feature, needed = _NEEDS[name]
    if not gpu.has(feature):
        raise ToolchainError(f"the {name} kernel needs {needed} is {gpu.name}.", "XLA runs on any GPU.")
    assembler.check(gpu)
    calls = importlib.import_module(f"jax_hopper.kernels.{op}.{name.replace('hopper', 'sm90')}.backend")
    if reason := calls.why_not_for(gpu, *problem):
        raise _UnsuitableError(f"the {name} kernel {reason}.")
    return Kernel(name, calls, gpu)
