"""The scales of two float8 operands, which multiply each step's sums as those are promoted.

The producer copies a step's into its stage with `cp.async`. Unlike TMA, that takes any layout and any first row.
"""

import jax
import jax.numpy as jnp
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jax_hopper.kernels.matmul.sm90 import entries
from jax_hopper.kernels.matmul.sm90.descriptors import BOX_ROW_BYTES
from jax_hopper.kernels.matmul.tile_scheduler import WorkTile
from jax_hopper.kernels.sm90 import fragments
from jax_hopper.kernels.sm90.pipeline import Pipeline
from jax_hopper.spec.matmul.params import FLOAT8_TYPES, MatmulSpec

_WIDEST_HALF = 128


def are_given(spec: MatmulSpec) -> bool:
    return spec.inputs.lhs.dtype in FLOAT8_TYPES and spec.inputs.is_quantized


def why_not(spec: MatmulSpec) -> str | None:
    for side, is_k_last in (("lhs", not spec.lhs_transposed), ("rhs", spec.rhs_transposed)):
        if reason := entries.why_not(spec, _of(spec, side), is_k_last, BOX_ROW_BYTES.value):
            return reason
    return None


def words(spec: MatmulSpec, rows: int, columns: int) -> tuple[int, ...]:
    """In a stage, for a tile of that shape: for its rows, and for its columns or just its two halves."""
    if not are_given(spec):
        return ()
    count = _of(spec, "rhs").shape[-2 if spec.rhs_transposed else -1]
    return rows, 2 if count == 1 or spec.shape[-1] // count % _WIDEST_HALF == 0 else columns


def arguments(spec: MatmulSpec) -> tuple[entries.Entries, ...]:
    """For operands whose K is last."""

    def of(side: str, length: int) -> entries.Entries:
        array = _of(spec, side).astype(jnp.float32)
        # Where a step has many, they are turned to lie side by side.
        is_turned = array.shape[-2] > _WIDEST_HALF
        return entries.entries(spec, array.mT if is_turned else array, not is_turned, length)

    return tuple(map(of, ("lhs", "rhs"), spec.shape[-2:])) if are_given(spec) else ()


def _of(spec: MatmulSpec, side: str) -> jax.Array:
    given = spec.inputs.lhs_block_scales if side == "lhs" else spec.inputs.block_scales
    return jnp.ones((1,) * len(spec.shape), jnp.float32) if given is None else given


@gluon.jit
def allocate(CONFIG: gl.constexpr) -> gl.tuple:
    buffers: gl.tuple = ()
    LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    for at in gl.static_range(len(CONFIG.scale_words)):
        buffers += (gl.allocate_shared_memory(gl.float32, [CONFIG.stages, CONFIG.scale_words[at]], LAYOUT),)
    return buffers


@gluon.jit
def _words(COUNT: gl.constexpr) -> gl.tensor:
    return gl.arange(0, max(COUNT, 32), gl.BlockedLayout([1], [32], [1], [0]))


@gluon.jit
def origins(scales: gl.tuple, tile: WorkTile, row: gl.tensor, CONFIG: gl.constexpr) -> gl.tuple:
    if len(scales) == 0:
        return ()
    else:
        columns = tile.column + _words(CONFIG.scale_words[1]) * (CONFIG.block_n // CONFIG.scale_words[1])
        return entries.origin(scales[0], tile, row + _words(CONFIG.scale_words[0])), entries.origin(
            scales[1], tile, columns
        )


@gluon.jit
def copy(
    scales: gl.tuple, firsts: gl.tuple, along: gl.tensor, is_past: gl.tensor, pipeline: Pipeline, step: gl.tensor
) -> None:
    """Past the end of K they are zeros, since those that lie there may be NaN."""
    for at in gl.static_range(2):
        target = pipeline.tile(step, len(pipeline.buffers) - 2 + at)
        word, first = _words(target.shape[0]), _address(pipeline, target)
        gl.inline_asm_elementwise(
            "@$4 cp.async.ca.shared.global [$1], [$2], 4, $3;",
            "=r,r,l,b,b",
            [first + 4 * word, entries.address(scales[at], firsts[at], along), is_past, word < target.shape[0]],
            gl.int32,
            is_pure=False,
            pack=1,
        )


@gluon.jit
def _address(pipeline: Pipeline, memory: gl.shared_memory_descriptor) -> gl.tensor:
    return gl.inline_asm("mov.b32 $0, $1;", "=r,r", [pipeline.for_assembly(memory)], gl.int32)


@gluon.jit
def _of_columns(pipeline: Pipeline, step: gl.tensor, HALF: gl.constexpr, like: gl.tensor) -> gl.tensor:
    words = pipeline.tile(step, len(pipeline.buffers) - 1)
    COUNT: gl.constexpr = words.shape[0] // 2
    return words.slice(HALF * COUNT, COUNT).load(gl.SliceLayout(0, like.type.layout))[None, :]


@gluon.jit
def of_rows(pipeline: Pipeline, step: gl.tensor, CONSUMER: gl.constexpr, like: gl.tensor) -> gl.tuple:
    """For each half, with its own scale if all its columns share one. They are loaded beside a product."""
    words = pipeline.tile(step, len(pipeline.buffers) - 2).slice(CONSUMER * fragments.ROWS, fragments.ROWS)
    scales = words.load(gl.SliceLayout(1, like.type.layout))[:, None]
    if pipeline.buffers[len(pipeline.buffers) - 1].shape[1] == 2:
        return [scales * _of_columns(pipeline, step, half, like) for half in (0, 1)]
    else:
        return scales, scales


@gluon.jit
def add(
    acc: gl.tensor, part: gl.tensor, factors: gl.tuple, pipeline: Pipeline, step: gl.tensor, HALF: gl.constexpr
) -> gl.tensor:
    part = gl.convert_layout(part, acc.type.layout, assert_trivial=True)
    if pipeline.buffers[len(pipeline.buffers) - 1].shape[1] > 2:
        part *= _of_columns(pipeline, step, HALF, part)
    CODE: gl.constexpr = "fma.rn.f32 $0, $1, $2, $3;"
    return gl.inline_asm_elementwise(CODE, "=f,f,f,f", [part, factors[HALF], acc], gl.float32, is_pure=False, pack=1)
