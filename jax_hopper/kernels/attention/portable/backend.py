"""The portable back ends, and how their kernels are launched."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
from triton import cdiv

from jax_hopper.kernels.attention import (
    block_mask,
    forward_params,
    padding,
    pointers,
    preprocess,
    results,
    score,
    tangents,
    tiling,
)
from jax_hopper.kernels.attention.gradients import launches
from jax_hopper.kernels.attention.portable.forward import portable_attention_forward
from jax_hopper.kernels.attention.portable.tangent import portable_attention_tangent
from jax_hopper.kernels.attention.summaries import summarise
from jax_hopper.kernels.backend import Backend
from jax_hopper.spec.attention import dq_accum
from jax_hopper.spec.attention.params import TANGENT_RESULTS, BackwardSpec, ForwardSpec, Spec, TangentSpec
from jax_hopper.toolchain import launch
from jax_hopper.toolchain.architectures import Feature
from jax_hopper.toolchain.target import Target


def _forward_config(spec: ForwardSpec, target: Target) -> tiling.TileConfig:
    return tiling.choose("remainder" if spec.with_remainder else "forward", spec, target)


def _forward(spec: ForwardSpec, target: Target, config: tiling.TileConfig) -> dict[str, jax.Array]:
    params = forward_params.of(spec, target, config.tile)
    return forward_params.run(portable_attention_forward, spec, target, params, config, pointers.parts(params.value))


def _tangent(
    spec: TangentSpec, target: Target, config: tiling.TileConfig, depth: int | None = None
) -> dict[str, jax.Array]:
    options, inputs, batch, summary = (
        spec.options,
        spec.inputs,
        spec.batch,
        summarise(target, spec.options, spec.inputs),
    )
    length, heads, _ = inputs.query.shape[-3:]

    def described(arrays: tuple[jax.Array, ...], live: jax.Array | None = None) -> tuple[pointers.PointerOperand, ...]:
        return tuple(pointers.operand_of(x, inputs.query, batch, live) for x in arrays)

    # The scores must be those of the forward pass, to the bit.
    query, key = (
        tuple(pointers.in_parts(pointers.split(spec, x), depth) for x in described(spec.with_tangent(name)))
        for name in ("query", "key")
    )
    value = described(spec.with_tangent("value"), padding.live_keys(summary, options, inputs))
    return launch.launch(
        portable_attention_tangent,
        target,
        ctas=math.prod(batch) * heads * cdiv(length, config.block_m) * pointers.parts(value[0]),
        PARTS=pointers.parts(value[0]),
        query=query,
        key=key,
        value=value,
        output=described(spec.saved.parts()),
        mask=block_mask.for_tiles(target, summary, options, inputs, batch, config.tile, transposed=False),
        score_fn=score.function_of(options, inputs, batch),
        params=tangents.params_of(spec),
        outputs={name: spec.wanted[name] for name in TANGENT_RESULTS},
        **config.launch_arguments(),
        PRECISION=pointers.precision(spec),
    )


def _backward(spec: BackwardSpec, target: Target, config: launches.GradientsConfig) -> dict[str, jax.Array]:
    if spec.accumulates:
        return dq_accum.added_by_xla(spec, lambda own: _backward(own, target, config))
    statistics = preprocess.preprocess(spec, target, rows=config.dq.block_m).statistics
    gradients = launches.Gradients(spec, target, config, summarise(target, spec.options, spec.inputs), statistics)
    return results.gradients(spec, statistics, gradients.of_query() | gradients.of_keys() | gradients.of_options())


FORWARD = Backend("portable", Feature.MMA, pointers.why_not, _forward_config, _forward)
TANGENT = Backend("portable", Feature.MMA, pointers.why_not, functools.partial(tiling.choose, "tangent"), _tangent)
BACKWARD = Backend("portable", Feature.MMA, pointers.why_not, launches.choose, _backward)


def tangent_after(forward: Backend[Any, Any], score_depth: Callable[[Spec], int]) -> Backend[TangentSpec, Any]:
    """For a forward kernel whose scores take so many columns of a head at a time."""

    def run(spec: TangentSpec, target: Target, config: tiling.TileConfig) -> dict[str, jax.Array]:
        return _tangent(spec, target, config, score_depth(spec))

    return dataclasses.replace(TANGENT, name=forward.name, applies=forward.applies, run=run)
