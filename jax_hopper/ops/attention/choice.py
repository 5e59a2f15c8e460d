"""Which implementation serves a call on the backend that it is being lowered for."""

import functools
import importlib
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jax_hopper.kernels.attention.problem import Options, Outputs
from jax_hopper.ops.attention import xla
from jax_hopper.ops.operation import Backend
from jax_hopper.toolchain import stack, target
from jax_hopper.toolchain.errors import ToolchainError

# For each value of `implementation`, the kernels to try, best first.
KERNELS: dict[str | None, tuple[str, ...]] = {
    None: ("hopper", "portable"),
    "triton": ("hopper", "portable"),
    "hopper": ("hopper",),
    "portable": ("portable",),
    "xla": (),
}


class Implementation(NamedTuple):
    forward: Callable[..., Outputs]
    backward: Callable[..., dict[str, Any]]


_XLA = Implementation(xla.forward, xla.backward)


def choose(options: Options, backend: Backend, types: Mapping[str, Any]) -> Implementation:
    if any(0 in array.shape for array in types.values()):
        return _XLA
    try:
        return _kernel(options, backend, types)
    except _NoKernel as refusal:
        if options.implementation is not None:
            raise refusal.kind(f"implementation={options.implementation!r} cannot run: {refusal}") from None
        if backend.platform in ("cuda", "rocm"):
            warn_of_fallback(str(refusal))
        return _XLA


@functools.cache
def warn_of_fallback(reason: str) -> None:
    warnings.warn(
        f"jax_hopper.attention is running through XLA, which is slower and needs memory for all scores: {reason} "
        'Pass implementation="xla" to accept this silently.',
        RuntimeWarning,
        stacklevel=2,
    )


class _NoKernel(Exception):
    def __init__(self, reason: str, kind: type[Exception]) -> None:
        super().__init__(reason)
        self.kind = kind


def _kernel(options: Options, backend: Backend, types: Mapping[str, Any]) -> Implementation:
    if backend.platform != "cuda":
        raise _NoKernel(f"the kernels need an NVIDIA GPU, and this call is for {backend.platform}.", ToolchainError)
    if missing := stack.why_unavailable():
        raise _NoKernel(missing, ToolchainError)
    gpu = target.resolve(backend.devices)
    refusals = []
    for name in KERNELS[options.implementation]:
        kernels = importlib.import_module(f"jax_hopper.kernels.attention.{name}.calls")
        if reason := kernels.why_not_on(gpu):
            refusals.append(_NoKernel(f"the {name} kernel {reason}.", ToolchainError))
        elif reason := kernels.why_not_for(options, types):
            refusals.append(_NoKernel(f"the {name} kernel {reason}.", ValueError))
        else:
            return Implementation(functools.partial(kernels.forward, gpu), functools.partial(kernels.backward, gpu))
    raise refusals[-1]
