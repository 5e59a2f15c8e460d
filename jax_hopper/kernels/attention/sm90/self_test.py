"""Checks the kernels' results on the GPU before their first use, where the assembler is known to be at risk.

A driver for CUDA 12 needs an assembler that can miscompile `wgmma` with an operand in registers. Whether it does
depends on the kernel, so each is tried with the call's own config, on a small random sample against XLA.
"""

import dataclasses
import functools
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_hopper.kernels.attention import pack_gqa
from jax_hopper.kernels.attention.sm90 import backward_launch, forward_launch, heuristics
from jax_hopper.kernels.attention.sm90.config import BackwardConfig, ForwardConfig
from jax_hopper.kernels.backend import Backend
from jax_hopper.spec.attention import params, xla
from jax_hopper.spec.attention.params import AXES, DIFFERENTIABLE, BackwardSpec, ForwardSpec, Inputs, Options
from jax_hopper.spec.request import Request
from jax_hopper.toolchain import assembler
from jax_hopper.toolchain.target import Target

# Long enough to wrap every pipeline many times.
_LONGEST = 2304
_WARP_ROWS = 16
# Rounding gives under half of this, and one wrong register in each step several times as much.
_MOST_ERROR = 0.03


def check(spec: ForwardSpec | BackwardSpec, target: Target, config: Any) -> str | None:
    ptxas = assembler.suited_to(target)
    # With pages or functions there is no fair sample, so for such an assembler the kernel awaits each `wgmma` at once.
    if not ptxas.is_suspect or spec.options.page_size is not None or spec.options.mods:
        return None
    # The size of a group that the kernel packs is in its code.
    is_packed = isinstance(config, ForwardConfig) and config.packs_gqa
    group = min(pack_gqa.group_size(spec.inputs), spec.inputs.query.shape[-2] if is_packed else 2)
    types = Inputs(**{name: _shrunk(name, spec.inputs, group) for name in spec.inputs.given()})
    scale = spec.options.fixed_scale and math.copysign(types.query.shape[-1] ** -0.5, spec.options.fixed_scale)
    options = dataclasses.replace(spec.options, fixed_scale=scale, request=Request("attention", None), is_part=False)
    if isinstance(config, BackwardConfig):
        # The code depends only on whether there are splits.
        config = dataclasses.replace(config, head_splits=min(config.head_splits, 2))
    errors = _errors_once(options, types, isinstance(spec, BackwardSpec) or spec.with_remainder, target, config)
    if (wrong := next((name for name, error in errors.items() if not error < _MOST_ERROR), None)) is None:
        return None
    cause = f"This driver needs ptxas {ptxas.release}, which is known to miscompile wgmma."
    return f"{wrong} is off by {errors[wrong]:.0%}. {cause}"


def after_forward(backward: Backend[BackwardSpec, Any]) -> Backend[BackwardSpec, Any]:
    """It needs statistics of the very scores that it makes, which only its own forward kernel is sure to give."""

    def both(spec: BackwardSpec, target: Target, config: Any) -> str | None:
        forward = ForwardSpec(spec.options, spec.inputs, params.saved_types(spec.inputs, True))
        return check(forward, target, heuristics.forward(forward, target)) or backward.self_test(spec, target, config)

    return dataclasses.replace(backward, self_test=both)


def _shrunk(name: str, inputs: Inputs, group: int) -> Any:
    """One sequence and one group of heads, with the alignments and the broadcasts that the kernel is compiled for."""
    like = getattr(inputs, name)

    def size(axis: str, whole: int) -> int:
        if axis == "heads":
            return 1 if name in ("key", "value") else min(whole, group)
        return min(whole, _LONGEST + whole % 64) if axis in ("queries", "keys") else whole

    own = like.shape[like.ndim - len(AXES[name]) :]
    return jax.ShapeDtypeStruct((1, *map(size, AXES[name], own)), like.dtype)


@functools.cache
def _errors_once(*arguments: Any) -> dict[str, float]:
    # A new thread is inside no trace, lowering or mesh.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_errors, *arguments).result()


def _sample(name: str, like: Any, size: int, rng: np.random.Generator) -> Any:
    fixed = {"scale": size**-0.5, **dict.fromkeys(("key_stop", "query_length", "key_length"), 2 * _LONGEST)}
    if name.endswith("noise"):
        return rng.integers(2**32, size=like.shape, dtype=like.dtype)
    if name == "mask":
        return (rng.random(like.shape) < 0.9).astype(like.dtype)
    if name in fixed or name not in DIFFERENTIABLE:
        return np.full(like.shape, fixed.get(name, 0), like.dtype)
    return rng.standard_normal(like.shape, np.float32).astype(like.dtype)


def _errors(options: Options, types: Inputs, with_remainder: bool, target: Target, config: Any) -> dict[str, float]:
    """For the output, or for the three main gradients, the relative error of the worst rows."""
    rng, size = np.random.default_rng(0), types.query.shape[-1]
    inputs = Inputs(**{name: _sample(name, like, size, rng) for name, like in types.given().items()})
    output_grad = _sample("value", params.saved_types(types, False)["output"], size, rng)

    def errors(inputs: Inputs, output_grad: jax.Array) -> dict[str, jax.Array]:
        wide = inputs._replace(**{name: getattr(inputs, name).astype(jnp.float32) for name in DIFFERENTIABLE[:3]})
        (output, residual), pullback = jax.vjp(lambda *x: xla.forward(options, Inputs(*x + wide[3:]))[:2], *wide[:3])
        if not isinstance(config, BackwardConfig):
            spec = ForwardSpec(options, inputs, params.saved_types(inputs, with_remainder))
            return {"the output": _worst_fragment(forward_launch.run(spec, target, config)["output"], output)}
        rounded, remainder = params.split(output, output_grad.dtype)
        saved = params.Saved(rounded, residual.mT, jnp.zeros_like(residual.mT), remainder)
        wanted = {name: getattr(types, name) for name in DIFFERENTIABLE[:3]}
        cotangents = params.Cotangents(output_grad, None)
        got = backward_launch.run(BackwardSpec(options, inputs, saved, cotangents, None, wanted), target, config)
        want = pullback((output_grad.astype(jnp.float32), jnp.zeros_like(residual)))
        return {f"the {name} gradient": _worst_fragment(got[name], x) for name, x in zip(wanted, want, strict=True)}

    device = next((x for x in jax.local_devices() if x.local_hardware_id == target.ordinal), None)
    program = jax.jit(errors, compiler_options={"xla_gpu_autotune_level": 0})
    return {name: float(x) for name, x in program(*jax.device_put((inputs, output_grad), device)).items()}


def _worst_fragment(got: jax.Array, want: jax.Array) -> jax.Array:
    """A spoilt register reaches all of a warp's rows, whereas rounding is large only in the odd row that cancels."""

    def sizes(x: jax.Array) -> jax.Array:
        squares = jnp.pad(jnp.sum(x[0] ** 2, -1), ((0, -x.shape[1] % _WARP_ROWS), (0, 0)))
        return jnp.sqrt(squares.reshape(-1, _WARP_ROWS, x.shape[2]).sum(1))

    return jnp.max(sizes(got.astype(want.dtype) - want) / jnp.maximum(sizes(want), sizes(want).mean() + 1e-2))
