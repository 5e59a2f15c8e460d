"""Checks the Hopper kernels' results on the GPU before their first use, where the assembler is known to be at risk.

A driver for CUDA 12 needs an assembler that can miscompile `wgmma` with an operand in registers. Whether it does
depends on the kernel, so each variant is tried, on random data against XLA.
"""

import dataclasses
import functools
import math
import warnings
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_hopper.ops.dispatch import Kernel
from jax_hopper.spec.attention import xla
from jax_hopper.spec.attention.params import AXES, DIFFERENTIABLE, Cotangents, Inputs, Options, Saved, has_remainder
from jax_hopper.toolchain import driver
from jax_hopper.toolchain.errors import ToolchainError

# Long enough to get the tiles of any longer sequence.
_LONGEST = 2304
_WARP_ROWS = 16
# Rounding gives under half of this, and one wrong register in each step several times as much.
_MOST_ERROR = 0.03

type _Types = tuple[tuple[str, jax.ShapeDtypeStruct], ...]


def check(options: Options, types: Mapping[str, Any], kernel: Kernel) -> None:
    from jax_hopper.toolchain import assembler

    ptxas = assembler.suited_to(kernel.target)
    # A paged kernel is built to await each `wgmma` there, as any other is.
    if kernel.name == "hopper" and ptxas.is_suspect and options.page_size is None:
        small = tuple((name, _shrunk(name, x, types)) for name, x in types.items() if name in AXES)
        if fault := _fault(
            dataclasses.replace(options, implementation=None, is_part=False), small, kernel, ptxas.release
        ):
            if options.implementation != "hopper":
                warnings.warn(f"jax_hopper.attention is taking a slower route: {fault}", RuntimeWarning, stacklevel=2)
            raise fault


def _shrunk(name: str, like: Any, types: Mapping[str, Any]) -> jax.ShapeDtypeStruct:
    """One sequence and one group of heads, with the alignments and the broadcasts that the kernel is compiled for."""
    group = min(types["query"].shape[-2] // types["key"].shape[-2], 2)

    def size(axis: str, whole: int) -> int:
        if axis == "heads":
            return 1 if name in ("key", "value") else min(whole, group)
        return min(whole, _LONGEST + whole % 64) if axis in ("queries", "keys") else whole

    own = like.shape[like.ndim - len(AXES[name]) :]
    return jax.ShapeDtypeStruct((1, *map(size, AXES[name], own)), like.dtype)


@functools.cache
def _fault(options: Options, types: _Types, kernel: Kernel, release: str) -> ToolchainError | None:
    # A new thread is inside no trace, lowering or mesh.
    with ThreadPoolExecutor(1) as thread:
        errors = thread.submit(_errors, options, dict(types), kernel).result()
    wrong = next((name for name, error in errors.items() if not error < _MOST_ERROR), None)
    if wrong is None:
        return None
    return ToolchainError(
        f"the hopper kernel failed its self-test: {wrong} is off by {errors[wrong]:.0%}. This driver needs ptxas "
        f"{release}, which is known to miscompile wgmma.",
        driver.UPGRADE,
    )


def _sample(name: str, like: jax.ShapeDtypeStruct, types: Mapping[str, Any], rng: np.random.Generator) -> Any:
    everything = 2 * _LONGEST
    fixed = {
        "scale": types["query"].shape[-1] ** -0.5,
        "key_stop": everything,
        "query_length": everything,
        "key_length": everything,
    }
    if name.endswith("noise"):
        return rng.integers(2**32, size=like.shape, dtype=like.dtype)
    if name == "mask":
        return (rng.random(like.shape) < 0.9).astype(like.dtype)
    if name in fixed or name not in DIFFERENTIABLE:
        return np.full(like.shape, fixed.get(name, 0), like.dtype)
    return rng.standard_normal(like.shape, np.float32).astype(like.dtype)


def _errors(options: Options, types: Mapping[str, Any], kernel: Kernel) -> dict[str, float]:
    """For the output and the three main gradients, the relative error of the worst rows."""
    rng, size = np.random.default_rng(0), types["query"].shape[-1]
    inputs = Inputs(**{name: _sample(name, like, types, rng) for name, like in types.items()})
    output_grad = rng.standard_normal((*types["query"].shape[:-1], types["value"].shape[-1]), np.float32)
    if options.fixed_scale:
        options = dataclasses.replace(options, fixed_scale=math.copysign(size**-0.5, options.fixed_scale))

    def results(forward: Any, backward: Any, inputs: Inputs, output_grad: jax.Array) -> dict[str, jax.Array]:
        # The kernel of a call that is not differentiated is another.
        alone = forward(options, inputs, with_remainder=False).output
        outputs = forward(options, inputs, with_remainder=has_remainder(inputs))
        saved = Saved(outputs.output, *outputs[2:])
        wanted = {name: jax.ShapeDtypeStruct.like(x) for name, x in inputs.given().items() if name in DIFFERENTIABLE}
        grads = backward(options, inputs, saved, Cotangents(output_grad.astype(saved.output.dtype), None), wanted)
        named = {f"the {name} gradient": grads[name] for name in DIFFERENTIABLE[:3]}
        return {"the output": alone, "the output that is saved": saved.output, **named}

    def errors(inputs: Inputs, output_grad: jax.Array) -> dict[str, jax.Array]:
        forward, backward = (functools.partial(x, kernel.target) for x in (kernel.calls.forward, kernel.calls.backward))
        got = results(forward, backward, inputs, output_grad)
        wide = inputs._replace(**{name: getattr(inputs, name).astype(jnp.float32) for name in DIFFERENTIABLE[:3]})
        return jax.tree.map(_worst_fragment, got, results(xla.forward, xla.backward, wide, output_grad))

    device = next((x for x in jax.local_devices() if x.local_hardware_id == kernel.target.ordinal), None)
    program = jax.jit(errors, compiler_options={"xla_gpu_autotune_level": 0})
    return {name: float(x) for name, x in program(*jax.device_put((inputs, output_grad), device)).items()}


def _worst_fragment(got: jax.Array, want: jax.Array) -> jax.Array:
    """A spoilt register reaches all of a warp's rows, whereas rounding is large only in the odd row that cancels."""

    def sizes(x: jax.Array) -> jax.Array:
        squares = jnp.pad(jnp.sum(x[0] ** 2, -1), ((0, -x.shape[1] % _WARP_ROWS), (0, 0)))
        return jnp.sqrt(squares.reshape(-1, _WARP_ROWS, x.shape[2]).sum(1))

    return jnp.max(sizes(got.astype(want.dtype) - want) / jnp.maximum(sizes(want), sizes(want).mean() + 1e-2))
