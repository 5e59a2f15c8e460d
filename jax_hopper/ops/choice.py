"""Which kernel, if any, serves a call on the backend that it is being lowered for."""

import functools
import importlib
import warnings
from typing import Any, NamedTuple

import jax

from jax_hopper.ops.operation import Backend
from jax_hopper.toolchain import stack, target
from jax_hopper.toolchain.errors import ToolchainError

# For each value of `implementation`, the kernels to try, best first.
_KERNELS: dict[str | None, tuple[str, ...]] = {
    None: ("hopper", "portable"),
    "triton": ("hopper", "portable"),
    "hopper": ("hopper",),
    "portable": ("portable",),
    "xla": (),
}


class Kernel(NamedTuple):
    name: str
    calls: Any  # The module that launches it.
    target: target.Target


def check(implementation: Any) -> None:
    if not isinstance(implementation, str | None) or implementation not in _KERNELS:
        raise ValueError(f"implementation must be one of {list(_KERNELS)}, got {implementation!r}.")


def choose(op: str, implementation: str | None, backend: Backend, *problem: Any) -> Kernel | None:
    """Asks `why_not_for(*problem)` of each kernel in the package `op`. None means XLA."""
    try:
        return _first_that_serves(op, implementation, backend, problem)
    except _NoKernel as refusal:
        _fall_back(op, implementation, refusal, backend.platform in ("cuda", "rocm"))
        return None


def rule_out_kernels(op: str, implementation: str | None, reason: str) -> None:
    """For a call that is known while tracing to need XLA."""
    if implementation != "xla":
        _fall_back(op, implementation, _NoKernel(reason, ValueError), jax.default_backend() == "gpu")


class _NoKernel(Exception):
    def __init__(self, reason: str, kind: type[Exception]) -> None:
        super().__init__(reason)
        self.kind = kind


def _fall_back(op: str, implementation: str | None, refusal: _NoKernel, is_on_gpu: bool) -> None:
    if implementation is not None:
        raise refusal.kind(f"implementation={implementation!r} cannot run: {refusal}") from None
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


def _first_that_serves(op: str, implementation: str | None, backend: Backend, problem: tuple[Any, ...]) -> Kernel:
    if backend.platform != "cuda":
        raise _NoKernel(f"the kernels need an NVIDIA GPU, and this call is for {backend.platform}.", ToolchainError)
    if missing := stack.why_unavailable():
        raise _NoKernel(missing, ToolchainError)
    gpu = target.resolve(backend.devices)
    refusals = []
    for name in _KERNELS[implementation]:
        calls = importlib.import_module(f"jax_hopper.kernels.{op}.{name}.calls")
        if reason := _why_not_on(name, gpu):
            refusals.append(_NoKernel(f"the {name} kernel {reason}.", ToolchainError))
        elif reason := calls.why_not_for(*problem):
            refusals.append(_NoKernel(f"the {name} kernel {reason}.", ValueError))
        else:
            return Kernel(name, calls, gpu)
    raise refusals[-1]


def _why_not_on(name: str, gpu: target.Target) -> str | None:
    if name == "hopper":
        return None if gpu.is_hopper else f"needs a Hopper GPU (sm_90a), and this one is {gpu.name}"
    return None if gpu.capability >= 80 else f"needs sm_80 or later, and this GPU is {gpu.name}"
