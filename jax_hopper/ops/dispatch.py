"""The one place that chooses what computes a call: a kernel, or XLA.

Most calls are settled by `run`, once the platform and the shard's shapes are known. One that no kernel could ever take
is settled while tracing, by `for_plain_jax`, and is then plain JAX to every transform.
"""

import functools
import warnings
from collections.abc import Mapping
from typing import Any

import jax

from jax_hopper.kernels.backend import Backend
from jax_hopper.ops import records, tuning
from jax_hopper.ops.backends import Op
from jax_hopper.ops.transforms.platform import Platform
from jax_hopper.spec.request import Request
from jax_hopper.toolchain import driver, stack, target
from jax_hopper.toolchain.architectures import Feature
from jax_hopper.toolchain.errors import ToolchainError

_KERNELS = ("float8", "latent", "short", "decode", "materialized", "narrow", "hopper", "float32", "portable")
# For each value of `implementation`, the back ends that it admits.
_ADMITTED: dict[str | None, tuple[str, ...]] = {
    None: (*_KERNELS, "xla"),
    "triton": _KERNELS,
    "hopper": ("float8", "latent", "decode", "narrow", "hopper"),
    "portable": ("decode", "portable"),
    "xla": (),
}
_XLA_VARIES = "It needs a kernel, since the order of XLA's sums depends on the shapes."
_GPUS = {Feature.WGMMA: "a Hopper GPU (sm_90a), and this one", Feature.MMA: "sm_80 or later, and this GPU"}


class _UnsuitableError(Exception):
    """The arguments are the cause, and not the machine."""


def request(function: str, implementation: Any, batch_invariant: bool = False) -> Request:
    if not isinstance(implementation, str | None) or implementation not in _ADMITTED:
        raise ValueError(f"implementation must be one of {list(_ADMITTED)}, got {implementation!r}.")
    if batch_invariant and implementation == "xla":
        raise ValueError(f'batch_invariant=True cannot run with implementation="xla". {_XLA_VARIES}')
    return Request(function, implementation, tuning.active(), batch_invariant=batch_invariant)


def run[Spec](op: Op[Spec], request: Request, spec: Spec, platform: Platform, inputs: Any) -> Mapping[str, jax.Array]:
    if any(x.size == 0 for x in jax.tree.leaves(inputs)):
        return op.fallback(spec)
    if request.implementation == "xla":
        records.noted(inputs, request, "xla", [])
        return op.fallback(spec)
    chosen, refusals = _choose(op, request, spec, platform)
    if chosen is None:
        _fall_back(request, refusals[-1], platform.name in ("cuda", "rocm"))
        records.noted(inputs, request, "xla", refusals)
        return op.fallback(spec)
    backend, gpu, config = chosen
    records.noted(inputs, request, backend.name, refusals, config)
    return backend.run(spec, gpu, config)


def _choose[Spec](
    op: Op[Spec], request: Request, spec: Spec, platform: Platform
) -> tuple[tuple[Backend[Spec, Any], target.Target, Any] | None, list[Exception]]:
    """The first back end that takes the call, with its target and config; and why each one before it did not."""
    if platform.name != "cuda":
        remedy = "Leave implementation unset to run anywhere. python -m jax_hopper doctor says why JAX uses no GPU."
        return None, [ToolchainError(f"the kernels need an NVIDIA GPU, and this call is for {platform.name}.", remedy)]
    if cause := stack.why_unavailable():
        return None, [ToolchainError(cause, stack.REMEDY)]
    # A target that is unknown or contradicted is a mistake to be mended, so it raises whatever was asked for.
    gpu, refusals = target.resolve(platform.devices), list[Exception]()
    for backend in op.backends():
        try:
            if backend.name in _ADMITTED[request.implementation] and backend.applies(spec, gpu):
                return (backend, gpu, _config(op, backend, request, spec, gpu)), refusals
        except (ToolchainError, _UnsuitableError) as refusal:
            refusals.append(refusal)
    return None, refusals


def _config[Spec](op: Op[Spec], backend: Backend[Spec, Any], request: Request, spec: Spec, gpu: target.Target) -> Any:
    """Raises if the back end cannot take the call."""
    from jax_hopper.toolchain import assembler

    if not gpu.has(backend.needs):
        cause = f"the {backend.name} kernel needs {_GPUS[backend.needs]} is {gpu.name}."
        raise ToolchainError(cause, "XLA runs on any GPU.")
    assembler.check(gpu)
    if reason := backend.why_not(spec, gpu):
        raise _UnsuitableError(f"the {backend.name} kernel {reason}.")
    config = tuning.overridden(backend.config(spec, gpu), f"{op.name}.{backend.name}", request.overrides)
    if fault := backend.self_test(spec, gpu, config):
        error = ToolchainError(f"the {backend.name} kernel failed its self-test: {fault}", driver.UPGRADE)
        if request.implementation != backend.name:
            warnings.warn(f"jax_hopper.{request.function} is taking a slower route: {error}", RuntimeWarning, 2)
        raise error
    return config


def for_plain_jax[Inputs](request: Request, inputs: Inputs, reason: str | None = None) -> Inputs | None:
    """The inputs to go on with in plain JAX, or None if a kernel may take the call. `reason` says why none can."""
    if request.implementation == "xla":
        return records.noted(inputs, request, "xla", [])
    if reason := reason or why_types_suit_no_kernel(inputs):
        _fall_back(request, _UnsuitableError(reason), jax.default_backend() == "gpu")
        return records.noted(inputs, request, "xla", [reason])
    return None


def why_types_suit_no_kernel(inputs: Any) -> str | None:
    for array in map(jax.typeof, jax.tree.leaves(inputs)):
        if any(map(jax.export.is_symbolic_dim, array.shape)):
            return "the kernels need every size to be known, and some are symbolic."
        if array.sharding.spec.reduced or array.sharding.spec.unreduced:
            return f"the kernels take no reduced or unreduced operands, got {array.str_short()}."
    return None


def _fall_back(request: Request, refusal: Exception, is_on_gpu: bool) -> None:
    if request.implementation is not None:
        opening = f"implementation={request.implementation!r} cannot run:"
        if isinstance(refusal, ToolchainError):
            raise ToolchainError(f"{opening} {refusal.cause}", refusal.remedy) from None
        raise ValueError(f"{opening} {refusal}") from None
    if request.batch_invariant:
        if isinstance(refusal, ToolchainError):
            raise ToolchainError(f"batch_invariant=True cannot run: {refusal.cause}", _XLA_VARIES) from None
        raise ValueError(f"batch_invariant=True cannot run: {refusal} {_XLA_VARIES}") from None
    if is_on_gpu and not records.IS_EXPLAINING.get():
        warn_of_fallback(request.function, str(refusal))


@functools.cache
def warn_of_fallback(function: str, reason: str) -> None:
    cost = ", which is slower" if function.endswith("attention") else ""
    remedy = 'Pass implementation="xla" to accept this silently.'
    warnings.warn(f"jax_hopper.{function} is running through XLA{cost}: {reason} {remedy}", RuntimeWarning, 2)
