"""The shape of a tile, and into how many parts the depth is split, from an estimate of the time that each takes."""

import math
from typing import NamedTuple

from triton import cdiv

from jax_hopper.kernels.matmul.hopper.matrices import BOX_ROW_BYTES, BOX_ROWS
from jax_hopper.kernels.matmul.problem import Problem
from jax_hopper.toolchain.target import Target

STAGING_ROW_BYTES = 256
_BOOKKEEPING_BYTES = 1024

# Rough figures for an H100, in clock cycles.
_LOADED_BYTES_PER_CYCLE = 54
_TILE_OVERHEAD = 1500
_SUMMING_OVERHEAD = 4000
_SUMMED_BYTES_PER_CYCLE = 1000


class Tiles(NamedTuple):
    groups: int  # Computing warpgroups, each with 64 rows.
    columns: int  # Of sums. A gated product makes half as many results.
    stages: int
    cluster: int  # Blocks, one above the other, that share the loading of their right operand.
    lag: int = 2
    stagger: int = 2
    staging: int = 256
    regs: int = 0


def choose(problem: Problem, target: Target) -> tuple[Tiles, int]:
    (results, rows, columns), inputs = problem.shape[-3:], problem.inputs
    matrices = math.prod(problem.batch) * results
    steps = cdiv(problem.depth * inputs.left.dtype.itemsize, BOX_ROW_BYTES.value * results)
    partial_tiles = inputs.right.shape[-3] // 2
    is_gated = inputs.up is not None

    def count(groups: int, width: int) -> int:
        return matrices * (cdiv(rows, groups * BOX_ROWS.value) + partial_tiles) * cdiv(columns, width >> is_gated)

    def cycles(choice: tuple[int, int, int]) -> float:
        groups, width, parts = choice
        step = max(2 * groups * width, _stage_bytes(groups, width) / _LOADED_BYTES_PER_CYCLE)
        waves = cdiv(count(groups, width) * parts, target.multiprocessors)
        summing = _SUMMING_OVERHEAD + 4 * parts * matrices * rows * columns / _SUMMED_BYTES_PER_CYCLE
        return waves * (cdiv(steps, parts) * step + _TILE_OVERHEAD) + (summing if parts > 1 else 0)

    shapes = ((2, 256), (1, 256)) if is_gated else ((2, 256), (2, 128), (1, 128))
    most_parts = min(steps, target.multiprocessors) if problem.can_be_split else 1
    groups, width, parts = min(((*shape, parts) for shape in shapes for parts in range(1, most_parts + 1)), key=cycles)
    room = target.shared_memory - _BOOKKEEPING_BYTES - groups * BOX_ROWS.value * STAGING_ROW_BYTES
    return Tiles(groups, width, room // _stage_bytes(groups, width), 1), parts


def _stage_bytes(groups: int, columns: int) -> int:
    return (groups * BOX_ROWS.value + columns) * BOX_ROW_BYTES.value
