"""The back ends for wide heads, and how their kernels are launched."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from triton import cdiv

from jax_hopper.kernels.attention import block_mask, forward_params, pointers, preprocess, results
from jax_hopper.kernels.attention.gradients import launches
from jax_hopper.kernels.attention.materialized import backward, chunks, forward
from jax_hopper.kernels.attention.materialized.chunks import Arrays, Chunk
from jax_hopper.kernels.attention.summaries import summarise
from jax_hopper.kernels.backend import Backend
from jax_hopper.spec.attention import delta_error, dq_accum
from jax_hopper.spec.attention.params import BackwardSpec, ForwardSpec, Spec, lengths, token_scales
from jax_hopper.toolchain import launch
from jax_hopper.toolchain.architectures import Feature
from jax_hopper.toolchain.target import Target

_BLOCK = chunks.BLOCK.value
_WARPS = 8
_STORED_BYTES = 2**29


@dataclass(frozen=True)
class MaterializedConfig:
    most_blocks: int  # In a chunk.
    # The kernel that stores blocks.
    blocks_each: int  # For a CTA.
    score_depth: int  # Columns of a head in each step.
    score_stages: int
    # Those that multiply by them.
    width: int
    depth: int
    stages: int


def _applies(spec: Spec, target: Target) -> bool:
    """Few queries would leave most of each block empty. No GPU but Hopper was timed."""
    has_queries = spec.inputs.query.shape[-3] > _BLOCK // 4 and not spec.options.request.batch_invariant
    return pointers.is_wide(spec) and has_queries and not token_scales(spec.inputs) and target.has(Feature.WGMMA)


def score_depth(spec: Spec) -> int:
    return 64 if spec.inputs.query.dtype.itemsize == 2 or pointers.is_split(spec) else 32


def _forward_config(spec: ForwardSpec, target: Target) -> MaterializedConfig:
    query, _, value = spec.inputs[:3]
    most_blocks = _STORED_BYTES // (_BLOCK**2 * query.dtype.itemsize)
    tiles = math.prod(spec.inputs.batch) * query.shape[-2] * cdiv(query.shape[-3], _BLOCK)
    width, depth = _filling(target, tiles, value.shape[-1], 128), score_depth(spec)
    if query.dtype.itemsize == 2:
        return MaterializedConfig(most_blocks, 4, depth, 3, width, 128, 3)
    if pointers.is_split(spec):
        return MaterializedConfig(most_blocks, 4, depth, 3, width, 64, 3)
    return MaterializedConfig(most_blocks, 4, depth, 2, 64, 64, 2)


def _filling(target: Target, tiles: int, columns: int, width: int) -> int:
    """That width, or half of it if half the SMs would have no part to make."""
    return width if 2 * tiles * cdiv(columns, width) > target.multiprocessors else width // 2


def _backward_config(spec: BackwardSpec, target: Target) -> MaterializedConfig:
    query, key, value = spec.inputs[:3]
    tiles = math.prod(spec.batch) * spec.wanted["key"].shape[-2] * cdiv(key.shape[-3], _BLOCK)
    width = _filling(target, tiles, key.shape[-1] + value.shape[-1], 512 // query.dtype.itemsize)
    depth = score_depth(spec)
    if query.dtype.itemsize == 2:
        return MaterializedConfig(_STORED_BYTES // (_BLOCK**2 * 4), 4, depth, 4, width, 64, 4)
    stages = 3 if pointers.is_split(spec) else 2
    return MaterializedConfig(_STORED_BYTES // (_BLOCK**2 * 10), 4, depth, stages, width, depth, stages)


def _chunk(spec: Spec, batch: tuple[int, ...], group_size: int, target: Target, config: MaterializedConfig) -> Chunk:
    batch_heads = math.prod(batch) * spec.inputs.query.shape[-2]
    sizes = lengths(spec.options, spec.inputs)
    return chunks.of(batch_heads, group_size, sizes, config.most_blocks, target.multiprocessors // 2)


def _store_blocks(
    kernel: Any, target: Target, config: MaterializedConfig, params: Any, chunk: Chunk, **more: Any
) -> Arrays:
    tiles = chunks.tile_count(chunk)
    splits = max(cdiv(chunk.key_blocks, config.blocks_each), min(chunk.key_blocks, target.multiprocessors // tiles))
    params = pointers.in_parts(params, config.score_depth, config.score_stages)
    return launch.launch(
        kernel, target, ctas=tiles * splits, params=params, chunk=chunk, splits=splits, warps=_WARPS, **more
    )


def _multiply(kernel: Any, target: Target, config: MaterializedConfig, updated: Arrays, **more: Any) -> Arrays:
    settings: dict[str, Any] = {"warps": _WARPS, "stages": config.stages, "DEPTH": config.depth, **more, **updated}
    return launch.launch(kernel, target, outputs={}, updates=tuple(updated), **settings)


def _empty(types: dict[str, jax.ShapeDtypeStruct]) -> Arrays:
    return {name: jax.lax.empty(x.shape, x.dtype) for name, x in types.items()}


def _forward(spec: ForwardSpec, target: Target, config: MaterializedConfig) -> Arrays:
    params = forward_params.of(spec, target, (_BLOCK, _BLOCK))
    narrow = pointers.in_parts(params, config.width)
    parts = pointers.parts(narrow.value)

    def step(chunk: Chunk, written: Arrays) -> Arrays:
        types = {
            "weights": chunks.blocks_type(chunk, params.query),
            "statistics": chunks.stored_type(chunk, forward.STATISTICS.value, jnp.float32),
        }
        stored = _store_blocks(forward.attention_block_weights, target, config, params, chunk, outputs=types)
        given = dict.fromkeys(forward_params.OUTPUTS) | stored | {"params": narrow, "chunk": chunk, "PARTS": parts}
        ctas = chunks.tile_count(chunk) * parts
        return _multiply(forward.attention_block_outputs, target, config, written, ctas=ctas, **given)

    chunk = _chunk(spec, spec.inputs.batch, params.key.group_size, target, config)
    return results.with_residual(spec, chunks.for_each(chunk, step, _empty(forward_params.output_types(spec))))


def _backward(spec: BackwardSpec, target: Target, config: MaterializedConfig) -> Arrays:
    if spec.accumulates:
        return dq_accum.added_by_xla(spec, lambda own: _backward(own, target, config))
    statistics = preprocess.preprocess(spec, target, rows=_BLOCK).statistics
    summary = summarise(target, spec.options, spec.inputs)
    gradients = launches.Gradients(spec, target, launches.choose(spec, target), summary, statistics)
    by_query, by_key = (
        gradients.params._replace(
            mask=block_mask.for_tiles(target, *gradients.masking, spec.batch, (_BLOCK, _BLOCK), x)
        )
        for x in (False, True)
    )
    for_query, for_keys = (pointers.in_parts(x, config.width) for x in (by_query, by_key))
    parts = pointers.parts(for_keys.key), pointers.parts(for_keys.value)
    chunk = _chunk(spec, spec.batch, spec.group_size, target, config)
    sums = delta_error.types(spec.inputs, spec.batch, False)
    adds, key_names = chunk.tiles < chunk.all_tiles, ("key_grad", "value_grad")
    types = dict.fromkeys(("weights", "ds"), chunks.blocks_type(chunk, by_query.query))
    unwritten: dict[str, Any] = dict.fromkeys(("slopes", "row_sums"))
    if sums:
        types["slopes"] = chunks.stored_type(chunk, _BLOCK, jnp.bfloat16)
        types["row_sums"], unwritten = chunks.stored_type(chunk, 1, jnp.float32), {}

    def step(chunk: Chunk, grads: Arrays) -> Arrays:
        stored = _store_blocks(
            backward.attention_block_grads, target, config, by_query, chunk, outputs=types, **unwritten
        )
        multiply = functools.partial(_multiply, target=target, config=config, chunk=chunk)
        of_keys = multiply(
            backward.attention_block_key_value_grads,
            updated={name: grads[name] for name in key_names},
            ctas=chunk.groups * chunk.key_blocks * sum(parts),
            params=for_keys,
            weights=stored.pop("weights"),
            ds=stored["ds"],
            PARTS=parts,
            ADDS=adds,
        )
        given: dict[str, Any] = dict.fromkeys((delta_error.LOGIT_GRADS, delta_error.QUERY_SLOPES)) | stored | unwritten
        return of_keys | multiply(
            backward.attention_block_query_grad,
            updated={name: grads[name] for name in ("query_grad", *sums)},
            ctas=chunks.tile_count(chunk) * parts[0],
            params=for_query,
            **given,
            PARTS=parts[0],
        )

    first = _empty({"query_grad": spec.wanted["query"], **sums})
    for name in key_names:
        like = spec.wanted[name.removesuffix("_grad")]
        first[name] = jnp.zeros(like.shape, jnp.float32) if adds else jax.lax.empty(like.shape, like.dtype)
    grads = chunks.for_each(chunk, step, first)
    computed = {name.removesuffix("_grad"): x for name, x in grads.items()}
    return results.gradients(spec, statistics, computed | gradients.in_parts(config.score_depth).of_options())


FORWARD = Backend("materialized", Feature.MMA, pointers.why_not, _forward_config, _forward, applies=_applies)
BACKWARD = Backend("materialized", Feature.MMA, pointers.why_not, _backward_config, _backward, applies=_applies)
