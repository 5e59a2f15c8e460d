"""The decode back end, and how its kernel is launched."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import triton.language as tl
from triton import cdiv

from jax_hopper.kernels.attention import dense_mask, padding, pointers, score
from jax_hopper.kernels.attention.decode import heuristics, kernels
from jax_hopper.kernels.attention.lookups import per_position
from jax_hopper.kernels.attention.split_kv import combine, ranges
from jax_hopper.kernels.attention.summaries import Summary
from jax_hopper.kernels.backend import Backend
from jax_hopper.kernels.common.strided import strided
from jax_hopper.spec.attention import mods
from jax_hopper.spec.attention.params import (
    ForwardSpec,
    is_decoding,
    is_inference,
    lengths,
    with_mask_checked,
)
from jax_hopper.toolchain import launch
from jax_hopper.toolchain.architectures import Feature
from jax_hopper.toolchain.target import Target

_TILE_ROWS = 64  # Of the portable kernel.
_MOST_QUERIES, _FEWEST_KEYS = 256, 1024


def _gives_results(spec: ForwardSpec) -> bool:
    return is_inference(spec) and "max_logits" not in spec.wanted and not spec.options.request.batch_invariant


def _applies(spec: ForwardSpec, _: Target) -> bool:
    return _gives_results(spec) and is_decoding(*lengths(spec.options, spec.inputs))


def _has_few_tiles(spec: ForwardSpec, target: Target) -> bool:
    """Whether the portable kernel would leave half of each tile empty, or half the SMs idle."""
    queries, keys = lengths(spec.options, spec.inputs)
    tiles = math.prod(spec.inputs.batch) * spec.inputs.query.shape[-2] * cdiv(queries, _TILE_ROWS)
    is_sparse = 2 * queries <= _TILE_ROWS or 2 * tiles <= target.multiprocessors
    return _gives_results(spec) and is_sparse and queries <= _MOST_QUERIES and keys >= _FEWEST_KEYS


def _params(spec: ForwardSpec, target: Target, config: heuristics.DecodeConfig) -> kernels.DecodeParams:
    options, inputs = spec.options, with_mask_checked(spec.inputs)
    if options.mask_mod is not None:
        # For so few queries, a dense mask is far smaller than the keys.
        shown = mods.mask(options.mask_mod, inputs)
        inputs = inputs._replace(mask=shown if inputs.mask is None else shown & (inputs.mask != 0))
        options = dataclasses.replace(options, mask_mod=None)
    batch, (queries, keys) = inputs.batch, lengths(options, inputs)
    inputs = padding.with_live_scales(Summary(), options, inputs)
    # The bounds keep out the padding before the first live key and after the last.
    live = padding.live_keys(Summary(), options, inputs) if padding.may_have_gaps(options, inputs) else None
    query, key, value = pointers.qkv(options, inputs, batch, (None, None, live))
    query, key = pointers.in_parts((query, key), config.key_width, config.part_stages)
    value = pointers.in_parts(value, config.value_width)
    mask = None if inputs.mask is None else strided(dense_mask.readable(inputs.mask), batch)
    query_ids = per_position(inputs.query_segments, queries, batch)
    key_ids = per_position(inputs.key_segments, keys, batch)
    segments = None if query_ids is None or key_ids is None else (query_ids, key_ids)
    is_8_bit = inputs.key.dtype.itemsize == inputs.value.dtype.itemsize == 1
    in_float16 = is_8_bit and inputs.query.dtype == jnp.bfloat16 and pointers.parts(key) == 1
    pairs = None
    is_widened_to_float16 = in_float16 or (is_8_bit and inputs.query.dtype == jnp.float16)
    if is_widened_to_float16 and inputs.value.shape[-1] % 32 == 0 and target.has(Feature.FLOAT8):
        pairs = value._replace(base=None, size=value.size // 2, width=value.width // 2)
    constants = config.block_m, config.block_n, pointers.parts(value), in_float16, pointers.precision(spec)
    bounds, score_fn = ranges.bounds(options, inputs), score.function_of(options, inputs, batch)
    operands = query, key, value, pairs, pointers.token_scales(inputs, (key, value), batch)
    return kernels.DecodeParams(*operands, bounds, mask, segments, score_fn, *map(tl.constexpr, constants))


def _run(spec: ForwardSpec, target: Target, config: heuristics.DecodeConfig) -> dict[str, jax.Array]:
    (options, inputs, _), params = spec, _params(spec, target, config)
    (length, heads), steps = inputs.query.shape[-3:-1], cdiv(lengths(options, inputs)[1], config.block_n)
    tiles = params.key.heads * cdiv(length * params.key.group_size, config.block_m) * params.parts.value
    plan = ranges.plan(params.bounds, tiles, steps, config.resident * target.multiprocessors)
    partial = launch.launch(
        kernels.attention_decode,
        target,
        params=params,
        **ranges.launch_arguments(params.bounds, plan, heads, inputs.value.shape[-1]),
        warps=config.warps,
        # A pipeline takes time to start, and has nothing to overlap in a single step.
        stages=config.stages if params.bounds.sequences * steps > plan.splits else 1,
    )
    return combine.combine(spec, target, plan, params.score_fn, partial)


FORWARD = Backend("decode", Feature.MMA, pointers.why_not, heuristics.choose, _run, applies=_applies)
FOR_FEW_TILES = dataclasses.replace(FORWARD, applies=_has_few_tiles)
