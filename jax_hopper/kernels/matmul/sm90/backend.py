"""The Hopper back end, and how its kernel is launched."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from triton import cdiv

from jax_hopper.kernels.backend import Backend
from jax_hopper.kernels.matmul import epilogue, tile_scheduler
from jax_hopper.kernels.matmul.sm90 import block_scales, descriptors, heuristics, indexed, pullback, softmax, stream_k
from jax_hopper.kernels.matmul.sm90.kernel import hopper_matmul
from jax_hopper.kernels.matmul.sm90.quantize import quantize
from jax_hopper.spec.matmul import float8, unfused
from jax_hopper.spec.matmul.params import FLOAT8_TYPES, HALF_TYPES, MatmulSpec
from jax_hopper.toolchain.architectures import Feature
from jax_hopper.toolchain.launch import launch
from jax_hopper.toolchain.target import Target

_ROW_ALIGNMENT = 16
_COLUMNS_WORTH_A_COPY = 8192
_SCATTERED = "scattered_"


def _why_not(spec: MatmulSpec, _: Target) -> str | None:
    spec = float8.types_of(spec)
    lhs, rhs = spec.inputs[:2]
    if lhs.dtype not in HALF_TYPES + FLOAT8_TYPES:
        return f"takes bfloat16, float16 and float8, got {lhs.dtype}"
    lengths: tuple[int, ...] = (spec.k,) if lhs.dtype in FLOAT8_TYPES else (lhs.shape[-1], rhs.shape[-1])
    if spec.is_packed and not spec.rhs_transposed and lhs.dtype in HALF_TYPES:
        # TMA starts to read `up` so far into each row.
        lengths += (spec.shape[-1],)
    for length, dtype in (*((length, lhs.dtype) for length in lengths), (spec.shape[-1], spec.dtype)):
        if length * dtype.itemsize % _ROW_ALIGNMENT:
            return f"takes and makes rows of a multiple of {_ROW_ALIGNMENT} bytes, got one of {length} in {dtype}"
    if spec.ragged and (rows := math.prod(lhs.shape[:-1])) > descriptors.MOST_ROWS:
        return f"takes up to {descriptors.MOST_ROWS} ragged rows, got {rows}"
    return (block_scales.why_not(spec) if block_scales.are_given(spec) else None) or tile_scheduler.why_too_large(spec)


def _config(spec: MatmulSpec, target: Target) -> heuristics.Sm90Config:
    return heuristics.choose(float8.types_of(spec), target)


def _run(spec: MatmulSpec, target: Target, config: heuristics.Sm90Config) -> dict[str, jax.Array]:
    spec = float8.quantized(spec, functools.partial(quantize, target))
    spec = _k_major(spec) if spec.inputs.lhs.dtype in FLOAT8_TYPES else spec.dequantized()
    if spec.is_gated and spec.inputs.bias is not None:
        spec = dataclasses.replace(spec, inputs=spec.inputs._replace(bias=_in_boxes(spec.inputs.bias)))
    spec = unfused.gathered(spec, _worth_a_copy(spec))
    compiled = dataclasses.replace(config, split_k=1)  # One kernel serves any number.
    return epilogue.with_split_k(spec, config.split_k, lambda spec: _launch(target, spec, compiled))


def _worth_a_copy(spec: MatmulSpec) -> list[str]:
    """Gathering slows each step down, so an operand whose rows take many steps is sorted into a copy first."""
    others = {"lhs": spec.shape[-1] << spec.is_gated, "rhs": spec.shape[-2]}
    # Each group of a ragged K takes a step, however few its rows.
    padding = max(descriptors.BOX_ROWS.value * spec.shape[-3] // spec.k, 1) if spec.ragged == "k" else 1
    return [name for name, other in others.items() if other * padding >= _COLUMNS_WORTH_A_COPY]


def _k_major(spec: MatmulSpec) -> MatmulSpec:
    """`wgmma` transposes only 16-bit operands."""
    names = ("lhs", "lhs_block_scales") * spec.lhs_transposed + ("rhs", "up", "block_scales") * (
        not spec.rhs_transposed
    )
    inputs = spec.inputs._replace(**{name: x.mT for name, x in spec.inputs.given().items() if name in names})
    return dataclasses.replace(spec, inputs=inputs, lhs_transposed=False, rhs_transposed=True)


def _in_boxes(both: jax.Array) -> jax.Array:
    """From the gate's columns and then those of `up`, the order of a gated tile's sums."""
    *leading, columns = both.shape
    box, halves = descriptors.BOX_ROWS.value, both.reshape(*leading, 2, columns // 2)
    whole = jnp.pad(halves, [(0, 0)] * (halves.ndim - 1) + [(0, -halves.shape[-1] % box)])
    return whole.reshape(*leading, 2, -1, box).swapaxes(-2, -3).reshape(*leading, -1)


def _fewest_for_as_many_waves(tiles: int, ctas: int) -> int:
    """More would not end sooner, but would draw more power at once, and cut across the swizzle groups that share L2."""
    return cdiv(tiles, cdiv(tiles, ctas))


def _launch(target: Target, spec: MatmulSpec, config: heuristics.Sm90Config) -> dict[str, jax.Array]:
    columns = config.block_n >> spec.is_gated
    step = descriptors.BOX_ROW_BYTES.value // spec.inputs.lhs.dtype.itemsize
    schedule = tile_scheduler.make_schedule(spec, config.block_m, columns, step)
    most = target.multiprocessors // config.cluster
    if config.cluster_k > 1:
        clusters = schedule.tiles
    elif spec.ragged or config.stream_k:
        clusters = min(schedule.tiles, most)
    else:
        clusters = _fewest_for_as_many_waves(schedule.tiles, most)
    reads, outputs = _writes(spec, config, columns)
    reads |= _operands(spec, config)
    if config.stream_k:
        reads["shares"] = stream_k.make_shares(schedule.tiles, clusters, cdiv(spec.k, step))
        outputs = stream_k.workspace(clusters, config.block_m, config.block_n) | outputs
    if spec.ragged:
        # Ragged tiles differ in length or are idle, so each goes to whichever CTA is free.
        reads["counter"] = jnp.zeros(1, jnp.int32)
    reads |= {"schedule": schedule, "TRANSPOSED": (spec.lhs_transposed, spec.rhs_transposed), "CONFIG": config}
    unused: dict[str, Any] = {name: None for name in hopper_matmul.arg_names if name not in outputs}
    written = launch(
        hopper_matmul,
        target,
        ctas=clusters,
        cluster=config.ctas,
        **unused | reads,
        outputs=outputs,
        updates=[name for name in ("counter", "addend") if name in reads],
    )
    return _results(spec, written)


def _results(spec: MatmulSpec, written: dict[str, jax.Array]) -> dict[str, jax.Array]:
    if spec.addend is not None:
        return {"result": written["addend"]}
    if spec.pullback is not None:
        tiles = {name: written[name] for name in ("hidden", *spec.pullback.grad_names)}
        return tiles | {"weights_grad": written["partials"].sum(0)}
    results = {name: written[own] for name in spec.written for own in (name, _SCATTERED + name) if own in written}
    return results | (softmax.combined(written["partials"]) if "partials" in written else {})


def _operands(spec: MatmulSpec, config: heuristics.Sm90Config) -> dict[str, Any]:
    (lhs, rhs, up), result = spec.inputs[:3], jax.ShapeDtypeStruct(spec.shape, spec.dtype)
    # In float8, the groups of a ragged K are whole steps.
    described = functools.partial(descriptors.descriptor, ragged=spec.ragged == "k" and spec.lhs_transposed)

    def gather(array: jax.Array, indices: jax.Array | None) -> indexed.Gather | None:
        return None if indices is None else indexed.Gather(array, indexed.rows_of(indices, array.shape[-1]))

    return {
        "rhs": described(rhs),
        "up": described(rhs if up is None else up) if spec.is_gated else None,
        "up_start": spec.shape[-1] if spec.is_packed else None,
        "lhs": described(lhs, box_rows=config.lhs_rows),
        "second": (None, None) if spec.second is None else tuple(map(described, spec.second)),
        "stacks": tuple(descriptors.stack(x, spec.batch) for x in (lhs, rhs, result)),
        "scales": block_scales.arguments(spec) or (None, None),
        "gathers": (gather(lhs, spec.indices.lhs), gather(rhs, spec.indices.rhs)),
    }


def _writes(spec: MatmulSpec, config: heuristics.Sm90Config, columns: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments of the epilogue, and its outputs."""
    result = jax.ShapeDtypeStruct(spec.shape, spec.dtype)
    reads: dict[str, Any] = {"epilogue_params": epilogue.make_epilogue(spec)}
    # A tile is stored in halves, which may be narrower than a full box.
    half_bytes = min(columns // 2 * spec.dtype.itemsize, descriptors.BOX_ROW_BYTES.value)
    stored = functools.partial(descriptors.descriptor, ragged=spec.ragged == "rows", box_row_bytes=half_bytes)
    outputs: dict[str, Any] = {_SCATTERED + name: result for name in spec.scattered}
    outputs |= {name: stored(result) for name in spec.written if name not in spec.scattered}
    if spec.indices.result is not None:
        reads["order"] = indexed.rows_of(spec.indices.result, spec.shape[-1])
    if spec.addend is not None:
        reads["addend"], outputs = stored(jnp.broadcast_to(spec.addend, spec.shape)), {}
    if spec.pullback is not None:
        reads["pullback"], outputs = pullback.arguments(spec, config.block_n)
    if spec.softmax is not None:
        reads["softmax"], partials = softmax.arguments(spec, config.block_n)
        outputs = partials if spec.softmax.shifts is None else partials | outputs
    return reads, outputs


MATMUL = Backend("hopper", Feature.WGMMA, _why_not, _config, _run)
