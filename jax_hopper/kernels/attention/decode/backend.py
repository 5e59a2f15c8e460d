"""The decode back end, and how its kernels are launched."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import triton.language as tl
from triton import cdiv

from jax_hopper.kernels.attention import dense_mask, padding, pointers, results, score
from jax_hopper.kernels.attention.decode import heuristics, kernels, split_ranges
from jax_hopper.kernels.attention.lookups import per_position
from jax_hopper.kernels.attention.summaries import Summary
from jax_hopper.kernels.backend import Backend
from jax_hopper.kernels.common.strided import strided
from jax_hopper.spec.attention import mods
from jax_hopper.spec.attention.params import (
    ForwardSpec,
    is_decoding,
    is_inference,
    lengths,
    saved_types,
    with_mask_checked,
)
from jax_hopper.toolchain import launch
from jax_hopper.toolchain.architectures import Feature
from jax_hopper.toolchain.target import Target

_TILE_ROWS = 64  # Of the portable kernel.
_MOST_QUERIES, _FEWEST_KEYS = 256, 1024


def _gives_results(spec: ForwardSpec) -> bool:
    return is_inference(spec) and "max_logits" not in spec.wanted


def _applies(spec: ForwardSpec, _: Target) -> bool:
    return _gives_results(spec) and is_decoding(*lengths(spec.options, spec.inputs))


def _has_few_tiles(spec: ForwardSpec, target: Target) -> bool:
    """Whether the portable kernel would leave half of each tile empty, or half the SMs idle."""
    queries, keys = lengths(spec.options, spec.inputs)
    tiles = math.prod(spec.inputs.batch) * spec.inputs.query.shape[-2] * cdiv(queries, _TILE_ROWS)
    is_sparse = 2 * queries <= _TILE_ROWS or 2 * tiles <= target.multiprocessors
    return _gives_results(spec) and is_sparse and queries <= _MOST_QUERIES and keys >= _FEWEST_KEYS


def _params(spec: ForwardSpec, config: heuristics.DecodeConfig) -> kernels.DecodeParams:
    options, inputs = spec.options, with_mask_checked(spec.inputs)
    if options.mask_mod is not None:
        # For so few queries, a dense mask is far smaller than the keys.
        shown = mods.mask(options.mask_mod, inputs)
        inputs = inputs._replace(mask=shown if inputs.mask is None else shown & (inputs.mask != 0))
        options = dataclasses.replace(options, mask_mod=None)
    batch, (queries, keys) = inputs.batch, lengths(options, inputs)
    # The bounds keep out the padding before the first live key and after the last.
    live = padding.live_keys(Summary(), options, inputs) if padding.may_have_gaps(options, inputs) else None
    query, key, value = pointers.qkv(options, inputs, batch, (None, None, live))
    query, key = pointers.in_parts((query, key), config.key_width, config.part_stages)
    value = pointers.in_parts(value, config.value_width)
    mask = None if inputs.mask is None else strided(dense_mask.readable(inputs.mask), batch)
    query_ids = per_position(inputs.query_segments, queries, batch)
    key_ids = per_position(inputs.key_segments, keys, batch)
    segments = None if query_ids is None or key_ids is None else (query_ids, key_ids)
    is_float8 = inputs.key.dtype.itemsize == inputs.value.dtype.itemsize == 1
    in_float16 = is_float8 and inputs.query.dtype == jnp.bfloat16 and pointers.parts(key) == 1
    constants = config.block_m, config.block_n, pointers.parts(value), in_float16, pointers.precision(spec)
    bounds, score_fn = split_ranges.bounds(options, inputs), score.function_of(options, inputs, batch)
    return kernels.DecodeParams(query, key, value, bounds, mask, segments, score_fn, *map(tl.constexpr, constants))


def _with_strides(sinks: jax.Array, batch: tuple[int, ...]) -> tuple[jax.Array, int, int]:
    """The divisions with which a `Strided` finds its sequence would show in a kernel as short as combine."""
    heads, is_shared = sinks.shape[-1], math.prod(sinks.shape[:-1]) == 1
    return sinks if is_shared else jnp.broadcast_to(sinks, (*batch, heads)), heads * (not is_shared), int(heads > 1)


def _run(spec: ForwardSpec, target: Target, config: heuristics.DecodeConfig) -> dict[str, jax.Array]:
    (options, inputs, _), params = spec, _params(spec, config)
    batch, (length, heads) = inputs.batch, inputs.query.shape[-3:-1]
    sequences, steps = params.bounds.sequences, cdiv(lengths(options, inputs)[1], config.block_n)
    tile_count = params.key.heads * cdiv(length * params.key.group_size, config.block_m) * params.parts.value
    splits = max(1, min(config.resident * target.multiprocessors // tile_count, sequences * steps))
    # One sequence needs no balancing, and among very many the GPU's own scheduler sees to it.
    counted = None if sequences == 1 else next((count for count in (32, 256, 1024) if sequences <= count), None)
    splits_each = cdiv(splits, sequences)
    splits = splits if counted else sequences * splits_each
    slots, size = (sequences + splits if counted else splits, length, heads), inputs.value.shape[-1]
    types = {
        "partial_sums": jax.ShapeDtypeStruct((*slots, size), jnp.float32),
        "partial_statistics": jax.ShapeDtypeStruct((*slots, 2), jnp.float32),
    }
    unbalanced: dict[str, Any] = {} if counted else {"slot_ranges": None}
    partial: dict[str, Any] = launch.launch(
        kernels.attention_decode,
        target,
        ctas=splits * tile_count,
        params=params,
        grid_sizes=(splits, tile_count, splits_each),
        **unbalanced,
        outputs=types | ({"slot_ranges": jax.ShapeDtypeStruct((sequences, 2), jnp.int32)} if counted else {}),
        warps=config.warps,
        # A pipeline takes time to start, and has nothing to overlap in a single step.
        stages=config.stages if sequences * steps > splits else 1,
        SEQUENCES=counted,
    )
    at_once, width = heuristics.for_combine(splits_each, sequences * length * heads, size, target)
    saved = saved_types(inputs, False)
    written = launch.launch(
        kernels.attention_decode_combine,
        target,
        ctas=sequences * length * heads * cdiv(size, width),
        **(unbalanced | partial),
        score_fn=params.score_fn._replace(sinks=None, mod=None),
        sinks=None if params.score_fn.sinks is None else _with_strides(params.score_fn.sinks.base[..., 0, 0], batch),
        sizes=(length, heads, params.key.group_size, splits_each),
        outputs={name: saved[name] for name in ("output", "log_sums", "shifts")},
        warps=1,
        SIZE=size,
        WIDTH=width,
        SLOTS=at_once,
    )
    return results.with_residual(spec, written)


FORWARD = Backend("decode", Feature.MMA, pointers.why_not, heuristics.choose, _run, applies=_applies)
FOR_FEW_TILES = dataclasses.replace(FORWARD, applies=_has_few_tiles)
