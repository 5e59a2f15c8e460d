"""The latent back end, and how its kernel is launched."""

import jax
import jax.numpy as jnp
from triton import cdiv, next_power_of_2
from triton.language import constexpr

from jax_hopper.kernels.attention import score
from jax_hopper.kernels.attention.sm90 import operands
from jax_hopper.kernels.attention.sm90.config import LatentConfig
from jax_hopper.kernels.attention.sm90.latent.kernel import hopper_attention_latent
from jax_hopper.kernels.attention.sm90.latent.pipelines import BOX
from jax_hopper.kernels.attention.split_kv import combine, ranges
from jax_hopper.kernels.backend import Backend
from jax_hopper.kernels.sm90.fragments import ROWS
from jax_hopper.spec.attention import pages
from jax_hopper.spec.attention.params import ForwardSpec, lengths
from jax_hopper.toolchain.architectures import Feature
from jax_hopper.toolchain.launch import launch
from jax_hopper.toolchain.target import Target

_NARROWEST, _WIDEST = 128, 512


def _applies(spec: ForwardSpec, _: Target) -> bool:
    return spec.options.value_size is not None


def _why_not(spec: ForwardSpec, _: Target) -> str | None:
    options, (query, key) = spec.options, spec.inputs[:2]
    heads, size = key.shape[-2:]
    assert options.value_size and options.page_size
    if query.dtype not in (jnp.bfloat16, jnp.float16) or key.dtype != query.dtype:
        return f"takes queries and pages that are both bfloat16 or both float16, got {query.dtype} and {key.dtype}"
    if heads > 1:
        return f"takes pages with one head, got {heads}"
    if size % 8 or size > _WIDEST + BOX.value or options.value_size > _WIDEST:
        return (
            f"takes a head size that is a multiple of 8 up to {_WIDEST + BOX.value} and a value_size up to {_WIDEST}, "
            f"got {size} and {options.value_size}"
        )
    if options.page_size % 8:
        return f"takes pages of a multiple of 8 slots, got {options.page_size}"
    return f"takes no {' or '.join(options.mods)}" if options.mods else None


def _config(spec: ForwardSpec, _: Target) -> LatentConfig:
    size = spec.options.value_size
    assert size
    width = int(next_power_of_2(max(size, spec.inputs.key.shape[-1] - BOX.value, _NARROWEST)))
    return LatentConfig(spec.inputs.key.shape[-1], size, width)


def _run(spec: ForwardSpec, target: Target, config: LatentConfig) -> dict[str, jax.Array]:
    (options, inputs, _), batch, tile = spec, spec.inputs.batch, (ROWS.value, BOX.value)
    assert options.page_size
    length, heads, size = inputs.query.shape[-3:]
    bounds, score_fn = ranges.bounds(options, inputs), score.function_of(options, inputs, batch)
    steps = cdiv(lengths(options, inputs)[1], BOX.value)
    tiles = cdiv(length * heads, ROWS.value)
    is_whole = options.request.batch_invariant
    plan = ranges.unsplit(bounds, tiles) if is_whole else ranges.plan(bounds, tiles, steps, target.multiprocessors)
    paging = operands.tma_pages(pages.live_table(options, inputs), options.page_size, batch, tile[0])
    key = operands.tma_operand(inputs.key, batch, 1, tile, None, paging)
    partial = launch(
        hopper_attention_latent,
        target,
        query=operands.tma_operand(inputs.query.reshape(*inputs.query.shape[:-3], -1, 1, size), batch, 1, tile),
        key=key._replace(is_read_once=constexpr(plan.tiles == 1)),
        # With several tiles of rows, arithmetic sets the pace, and a stage is free too late to hide memory's latency.
        pool=inputs.key if plan.tiles > 1 else None,
        bounds=bounds,
        score_fn=score_fn._replace(sinks=None),
        heads=heads,
        **ranges.launch_arguments(bounds, plan, heads, config.value_size),
        CONFIG=config,
    )
    narrow = spec._replace(inputs=inputs._replace(value=inputs.value[..., : config.value_size]))
    results = combine.combine(narrow, target, plan, score_fn, partial)
    # The caller cuts these columns off again, and XLA then does neither.
    padding = [(0, 0)] * (inputs.query.ndim - 1) + [(0, size - config.value_size)]
    return results | {"output": jnp.pad(results["output"], padding)}


FORWARD = Backend("latent", Feature.WGMMA, _why_not, _config, _run, applies=_applies)
