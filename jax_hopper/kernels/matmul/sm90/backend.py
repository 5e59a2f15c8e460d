"""The Hopper back end, and how its kernel is launched."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from triton import cdiv

from jax_hopper.kernels.backend import Backend
from jax_hopper.kernels.matmul import epilogue, tile_scheduler
from jax_hopper.kernels.matmul.sm90 import descriptors, heuristics, stream_k
from jax_hopper.kernels.matmul.sm90.kernel import hopper_matmul
from jax_hopper.spec.matmul.params import FLOAT8_TYPES, HALF_TYPES, MatmulSpec
from jax_hopper.toolchain.architectures import Feature
from jax_hopper.toolchain.launch import launch
from jax_hopper.toolchain.target import Target

_ROW_ALIGNMENT = 16


def _why_not(spec: MatmulSpec, _: Target) -> str | None:
    lhs, rhs = spec.inputs[:2]
    if lhs.dtype not in HALF_TYPES + FLOAT8_TYPES:
        return f"takes bfloat16, float16 and float8, got {lhs.dtype}"
    lengths = (spec.k,) if lhs.dtype in FLOAT8_TYPES else (lhs.shape[-1], rhs.shape[-1])
    for length, dtype in (*((length, lhs.dtype) for length in lengths), (spec.shape[-1], spec.dtype)):
        if length * dtype.itemsize % _ROW_ALIGNMENT:
            return f"takes and makes rows of a multiple of {_ROW_ALIGNMENT} bytes, got one of {length} in {dtype}"
    if spec.ragged and (rows := math.prod(lhs.shape[:-1])) > descriptors.MOST_ROWS:
        return f"takes up to {descriptors.MOST_ROWS} ragged rows, got {rows}"
    return tile_scheduler.why_too_large(spec)


def _run(spec: MatmulSpec, target: Target, config: heuristics.Sm90Config) -> dict[str, jax.Array]:
    if spec.inputs.lhs.dtype in FLOAT8_TYPES:
        spec = _k_major(spec)
    compiled = dataclasses.replace(config, split_k=1)  # One kernel serves any number.
    return epilogue.with_split_k(spec, config.split_k, lambda spec: _launch(target, spec, compiled))


def _k_major(spec: MatmulSpec) -> MatmulSpec:
    """`wgmma` transposes only 16-bit operands."""
    lhs, rhs, up = spec.inputs[:3]
    if spec.lhs_transposed:
        lhs = lhs.mT
    if not spec.rhs_transposed:
        rhs, up = jax.tree.map(jnp.matrix_transpose, (rhs, up))
    inputs = spec.inputs._replace(lhs=lhs, rhs=rhs, up=up)
    return dataclasses.replace(spec, inputs=inputs, lhs_transposed=False, rhs_transposed=True)


def _fewest_for_as_many_waves(tiles: int, ctas: int) -> int:
    """More would not end sooner, but would draw more power at once, and cut across the swizzle groups that share L2."""
    return cdiv(tiles, cdiv(tiles, ctas))


def _launch(target: Target, spec: MatmulSpec, config: heuristics.Sm90Config) -> dict[str, jax.Array]:
    (lhs, rhs, up), batch = spec.inputs[:3], spec.batch
    columns, step = config.block_n >> (up is not None), descriptors.BOX_ROW_BYTES.value // lhs.dtype.itemsize
    schedule = tile_scheduler.make_schedule(spec, config.block_m, columns, step)
    result, most = jax.ShapeDtypeStruct(spec.shape, spec.dtype), target.multiprocessors // config.cluster
    if config.cluster_k > 1:
        clusters = schedule.tiles
    elif spec.ragged or config.stream_k:
        clusters = min(schedule.tiles, most)
    else:
        clusters = _fewest_for_as_many_waves(schedule.tiles, most)
    shares = stream_k.make_shares(schedule.tiles, clusters, cdiv(spec.k, step)) if config.stream_k else None
    workspace = stream_k.workspace(clusters, config.block_m, config.block_n)
    unused: dict[str, Any] = spec.unwritten | dict.fromkeys(() if config.stream_k else workspace)
    # A tile is stored in halves, which may be narrower than a full box.
    half_bytes = min(columns // 2 * spec.dtype.itemsize, descriptors.BOX_ROW_BYTES.value)
    stored = descriptors.descriptor(result, spec.ragged == "rows", box_row_bytes=half_bytes)
    written = launch(
        hopper_matmul,
        target,
        ctas=clusters,
        cluster=config.ctas,
        rhs=descriptors.descriptor(rhs, spec.ragged == "k"),
        up=None if up is None else descriptors.descriptor(up),
        lhs=descriptors.descriptor(lhs, spec.ragged == "k", config.lhs_rows),
        stacks=tuple(descriptors.stack(x, batch) for x in (lhs, rhs, result)),
        schedule=schedule,
        shares=shares,
        # Ragged tiles differ in length or are idle, so each goes to whichever CTA is free.
        counter=jnp.zeros(1, jnp.int32) if spec.ragged else None,
        epilogue_params=epilogue.make_epilogue(spec),
        **unused,
        outputs=(workspace if config.stream_k else {}) | dict.fromkeys(spec.written, stored),
        updates=("counter",) if spec.ragged else (),
        TRANSPOSED=(spec.lhs_transposed, spec.rhs_transposed),
        CONFIG=config,
    )
    return {name: written[name] for name in spec.written}


MATMUL = Backend("hopper", Feature.WGMMA, _why_not, heuristics.choose, _run)
