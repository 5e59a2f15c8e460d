"""What the Hopper kernel takes, and how it is launched."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from triton import cdiv

from jax_hopper.kernels.matmul import epilogue, plan
from jax_hopper.kernels.matmul.hopper import matrices, tiles
from jax_hopper.kernels.matmul.hopper.kernel import hopper_matmul
from jax_hopper.kernels.matmul.problem import FLOAT8_TYPES, HALF_TYPES, Problem
from jax_hopper.toolchain.launch import launch
from jax_hopper.toolchain.target import Target

_ROW_ALIGNMENT = 16


def why_not_for(_: Target, problem: Problem) -> str | None:
    left, right = problem.inputs[:2]
    if left.dtype not in HALF_TYPES + FLOAT8_TYPES:
        return f"takes bfloat16, float16 and float8, got {left.dtype}"
    lengths = (problem.depth,) if left.dtype in FLOAT8_TYPES else (left.shape[-1], right.shape[-1])
    for length, dtype in (*((length, left.dtype) for length in lengths), (problem.shape[-1], problem.dtype)):
        if length * dtype.itemsize % _ROW_ALIGNMENT:
            return f"takes and makes rows of a multiple of {_ROW_ALIGNMENT} bytes, got one of {length} in {dtype}"
    if problem.ragged and (rows := math.prod(left.shape[:-1])) > matrices.MOST_ROWS:
        return f"takes up to {matrices.MOST_ROWS} ragged rows, got {rows}"
    return plan.why_too_large(problem)


def multiply(target: Target, problem: Problem) -> dict[str, jax.Array]:
    if problem.inputs.left.dtype in FLOAT8_TYPES:
        problem = _contiguous_in_depth(problem)
    shape, parts = tiles.choose(problem, target)
    return epilogue.in_parts(problem, parts, lambda problem: _launch(target, problem, shape))


def _contiguous_in_depth(problem: Problem) -> Problem:
    """`wgmma` transposes only 16-bit operands."""
    left, right, up = problem.inputs[:3]
    if problem.left_transposed:
        left = left.mT
    if not problem.right_transposed:
        right, up = jax.tree.map(jnp.matrix_transpose, (right, up))
    inputs = problem.inputs._replace(left=left, right=right, up=up)
    return dataclasses.replace(problem, inputs=inputs, left_transposed=False, right_transposed=True)


def _fewest_for_as_many_waves(tiles: int, blocks: int) -> int:
    """More would not end sooner, but would draw more power at once, and cut across the bands that share L2."""
    return cdiv(tiles, cdiv(tiles, blocks))


def _launch(target: Target, problem: Problem, shape: tiles.Tiles) -> dict[str, jax.Array]:
    (left, right, up), batch = problem.inputs[:3], problem.batch
    order = plan.describe(
        problem,
        shape.rows,
        shape.columns if up is None else shape.columns // 2,
        matrices.BOX_ROW_BYTES.value // left.dtype.itemsize,
    )
    result, most = jax.ShapeDtypeStruct(problem.shape, problem.dtype), target.multiprocessors // shape.cluster
    written = launch(
        hopper_matmul,
        target,
        blocks=min(order.tiles, most) if problem.ragged else _fewest_for_as_many_waves(order.tiles, most),
        cluster=shape.cluster,
        right=matrices.descriptor(right, problem.ragged == "depth"),
        up=None if up is None else matrices.descriptor(up),
        left=matrices.descriptor(left, problem.ragged == "depth"),
        stacks=tuple(matrices.stack(x, batch) for x in (left, right, result)),
        order=order,
        # Ragged tiles differ in length or are idle, so each goes to whichever block is free.
        counter=jnp.zeros(1, jnp.int32) if problem.ragged else None,
        finish=epilogue.describe(problem),
        **problem.unwritten,
        outputs=dict.fromkeys(problem.written, matrices.descriptor(result, problem.ragged == "rows")),
        updates=("counter",) if problem.ragged else (),
        TRANSPOSED=(problem.left_transposed, problem.right_transposed),
        TILES=shape,
    )
    return {name: written[name] for name in problem.written}
