"""The back end for narrow weights, and how its kernel is launched."""

import dataclasses
import functools
from typing import Any

import jax
from triton import cdiv

from jax_hopper.kernels.backend import Backend
from jax_hopper.kernels.matmul import epilogue, tile_scheduler
from jax_hopper.kernels.matmul.sm90 import descriptors, entries, stream_k
from jax_hopper.kernels.matmul.sm90.narrow import heuristics, widening
from jax_hopper.kernels.matmul.sm90.narrow.kernel import hopper_narrow_matmul
from jax_hopper.kernels.matmul.sm90.narrow.weights import SHORTEST_PIECE
from jax_hopper.spec.matmul.params import FLOAT8_TYPES, HALF_TYPES, MatmulSpec
from jax_hopper.spec.matmul.unfused import unfused
from jax_hopper.toolchain.architectures import Feature
from jax_hopper.toolchain.launch import launch
from jax_hopper.toolchain.target import Target

_ROW_ALIGNMENT = 128  # Bits.
_CHUNK = 8  # Columns.


def _applies(spec: MatmulSpec, target: Target) -> bool:
    return spec.inputs.is_quantized and spec.inputs.lhs.dtype not in FLOAT8_TYPES and target.has(Feature.WGMMA)


def _why_not(spec: MatmulSpec, _: Target) -> str | None:
    lhs, rhs = spec.inputs[:2]
    if lhs.dtype not in HALF_TYPES:
        return f"takes inputs in bfloat16 and float16, got {lhs.dtype}"
    for length, dtype in ((spec.k, lhs.dtype), (spec.shape[-1], lhs.dtype), (rhs.shape[-1], rhs.dtype)):
        if length * jax.dtypes.itemsize_bits(dtype) % _ROW_ALIGNMENT:
            return f"takes and makes rows of a multiple of 16 bytes, got one of {length} in {dtype}"
    for array in spec.inputs.blocks().values():
        if reason := entries.why_not(spec, array, spec.rhs_transposed, SHORTEST_PIECE):
            return reason
    return tile_scheduler.why_too_large(spec)


def _run(spec: MatmulSpec, target: Target, config: heuristics.NarrowConfig) -> dict[str, jax.Array]:
    if spec.lhs_transposed:
        spec = dataclasses.replace(spec, inputs=spec.inputs._replace(lhs=spec.inputs.lhs.mT), lhs_transposed=False)
    run = functools.partial(_launch, target, dataclasses.replace(config, split_k=1))  # One kernel serves any number.
    return unfused(spec, lambda bare: epilogue.with_split_k(bare, config.split_k, run))


def _launch(target: Target, config: heuristics.NarrowConfig, spec: MatmulSpec) -> dict[str, jax.Array]:
    (lhs, rhs), bits = spec.inputs[:2], jax.dtypes.itemsize_bits(spec.inputs.rhs.dtype)
    rows, columns = (config.block_k, config.block_n)[:: -1 if spec.rhs_transposed else 1]
    box_row_bytes = min(columns * bits // 8, descriptors.BOX_ROW_BYTES.value)
    schedule = tile_scheduler.make_schedule(spec, config.block_m, config.block_n, config.block_k)
    if spec.ragged:
        # Idle tiles then all come last, and leave the CTAs equal shares of the others.
        schedule = schedule._replace(swizzle=1)
    ctas, blocks = min(schedule.tiles, target.multiprocessors), (spec.inputs.zero_points, spec.inputs.block_scales)
    if config.reads_once and not (config.stream_k or spec.ragged):
        # Waves of one size, since a thin last one would not keep memory busy.
        ctas = cdiv(schedule.tiles, cdiv(schedule.tiles, ctas))
    outputs: dict[str, Any] = dict.fromkeys(spec.written, jax.ShapeDtypeStruct(spec.shape, spec.dtype))
    if config.stream_k:
        outputs = stream_k.workspace(ctas, config.block_m, config.block_n) | outputs
    unused: dict[str, Any] = {name: None for name in ("heads", "semaphores", "preactivation") if name not in outputs}
    written = launch(
        hopper_narrow_matmul,
        target,
        ctas=ctas,
        rhs=descriptors.descriptor(entries.as_bytes(rhs), box_rows=rows, box_row_bytes=box_row_bytes),
        lhs=descriptors.descriptor(lhs, box_rows=config.block_m),
        stacks=tuple(descriptors.stack(x, spec.batch) for x in (lhs, rhs)),
        blocks=tuple(entries.entries(spec, x, spec.rhs_transposed, spec.shape[-1]) for x in blocks if x is not None),
        format=widening.format_of(spec, config.scales_runs),
        schedule=schedule,
        shares=stream_k.make_shares(schedule.tiles, ctas, cdiv(spec.k, config.block_k)) if config.stream_k else None,
        epilogue_params=epilogue.make_epilogue(spec),
        chunks=spec.shape[-1] // _CHUNK,
        **unused,
        outputs=outputs,
        TRANSPOSED=spec.rhs_transposed,
        CONFIG=config,
    )
    return {name: written[name] for name in spec.written}


MATMUL = Backend("narrow", Feature.WGMMA, _why_not, heuristics.choose, _run, applies=_applies)
