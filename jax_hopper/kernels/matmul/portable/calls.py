"""What the portable kernel takes, and how it is launched."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import triton.language as tl

from jax_hopper.kernels.matmul import epilogue, plan
from jax_hopper.kernels.matmul.portable.kernel import Operand, portable_matmul
from jax_hopper.kernels.matmul.problem import FLOAT8_TYPES, Problem
from jax_hopper.kernels.strided import strided
from jax_hopper.toolchain import launch
from jax_hopper.toolchain.target import Target

# XLA's default is TF32 too. The others are three products of split operands.
_PRECISIONS = {
    jax.lax.Precision.DEFAULT: "tf32",
    jax.lax.Precision.HIGH: "bf16x3",
    jax.lax.Precision.HIGHEST: "tf32x3",
}
_FEWEST_STEPS_IN_A_PART = 4


class Tiles(NamedTuple):
    rows: int
    columns: int
    step: int


def why_not_for(_: Target, problem: Problem) -> str | None:
    return plan.why_too_large(problem)


def multiply(target: Target, problem: Problem) -> dict[str, jax.Array]:
    if problem.inputs.left.dtype in FLOAT8_TYPES:
        # Not every GPU has these types, and bfloat16 holds both exactly.
        widened = jax.tree.map(lambda x: x.astype(jnp.bfloat16) if x.dtype in FLOAT8_TYPES else x, problem.inputs)
        problem = dataclasses.replace(problem, inputs=widened)
    tiles, (rows, columns) = _tiles(problem), problem.shape[-2:]
    parts = 1
    if problem.can_be_split:
        count = math.prod(problem.batch) * math.ceil(rows / tiles.rows) * math.ceil(columns / tiles.columns)
        parts = max(1, min(2 * target.multiprocessors // count, problem.depth // tiles.step // _FEWEST_STEPS_IN_A_PART))
    return epilogue.in_parts(problem, parts, lambda problem: _launch(target, problem, tiles))


def _tiles(problem: Problem) -> Tiles:
    """Three stages of the largest fit the 99 KiB of the smallest GPU."""
    rows_in_a_group = problem.shape[-2] // problem.inputs.right.shape[-3]
    is_split = problem.precision != jax.lax.Precision.DEFAULT
    is_narrow = problem.inputs.up is not None or is_split
    return Tiles(32 if rows_in_a_group <= 32 else 128, 64 if is_narrow else 128, 128 // problem.inputs.left.itemsize)


def _launch(target: Target, problem: Problem, tiles: Tiles) -> dict[str, jax.Array]:
    def operand(array: jax.Array, depth_first: bool) -> Operand:
        values = strided(array, problem.batch)
        return Operand(values, array.shape[-1] // values.alignment.value, tl.constexpr(depth_first))

    (left, right, up), order = problem.inputs[:3], plan.describe(problem, *tiles)
    alignment = math.gcd(problem.shape[-1], 8)
    is_float32 = left.dtype == jnp.float32
    return launch.launch(
        portable_matmul,
        target,
        blocks=order.tiles,
        warps=8 if tiles.rows > 32 else 4,
        stages=2 if is_float32 else 3,
        left=operand(left, problem.left_transposed),
        right=operand(right, not problem.right_transposed),
        up=None if up is None else operand(up, not problem.right_transposed),
        order=order,
        finish=epilogue.describe(problem),
        width=problem.shape[-1] // alignment,
        **problem.unwritten,
        outputs=dict.fromkeys(problem.written, jax.ShapeDtypeStruct(problem.shape, problem.dtype)),
        TILES=tiles,
        ALIGNMENT=alignment,
        PRECISION=_PRECISIONS[problem.precision] if is_float32 else None,
    )
