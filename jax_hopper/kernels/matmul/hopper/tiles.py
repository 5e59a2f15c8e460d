"""The shape of a tile, and into how many parts the depth is split, from an estimate of the time that each takes."""

import math
from typing import NamedTuple

from triton import cdiv

from jax_hopper.kernels.matmul.hopper.matrices import BOX_ROW_BYTES, BOX_ROWS, STAGED_BOXES
from jax_hopper.kernels.matmul.problem import Problem
from jax_hopper.toolchain.target import Target

_BOX_BYTES = BOX_ROWS.value * BOX_ROW_BYTES.value
_BOOKKEEPING_BYTES = 3072

# Rough figures for an H100, in clock cycles.
_LOADED_BYTES_PER_CYCLE = 47
_TILE_OVERHEAD = 1500
_SUMMING_OVERHEAD = 4000
_SUMMED_BYTES_PER_CYCLE = 1000


class Tiles(NamedTuple):
    groups: int  # Computing warpgroups, each with 64 rows.
    columns: int  # Of sums. A gated product makes half as many results.
    cluster: int  # Blocks, one above the other, that share the loading of their right operand.
    stages: int = 0

    @property
    def rows(self) -> int:
        """Of a whole cluster."""
        return self.cluster * self.groups * BOX_ROWS.value


def choose(problem: Problem, target: Target) -> tuple[Tiles, int]:
    (results, rows, columns), inputs = problem.shape[-3:], problem.inputs
    matrices, is_gated = math.prod(problem.batch) * results, inputs.up is not None
    steps = cdiv(problem.depth * inputs.left.dtype.itemsize, BOX_ROW_BYTES.value * results)
    partial_tiles = inputs.right.shape[-3] // 2

    def cycles(choice: tuple[Tiles, int]) -> float:
        tiles, parts = choice
        count = parts * matrices * (cdiv(rows, tiles.rows) + partial_tiles) * cdiv(columns, tiles.columns >> is_gated)
        waves = cdiv(count, target.multiprocessors // tiles.cluster)
        loaded = (tiles.groups + tiles.columns // BOX_ROWS.value / tiles.cluster) * _BOX_BYTES
        step = max(2 * tiles.groups * tiles.columns, loaded / _LOADED_BYTES_PER_CYCLE)
        summing = _SUMMING_OVERHEAD + 4 * parts * matrices * rows * columns / _SUMMED_BYTES_PER_CYCLE
        return waves * (cdiv(steps, parts) * step + _TILE_OVERHEAD) + (summing if parts > 1 else 0)

    shapes = [Tiles(2, 256, 1), *([Tiles(1, 256, 1)] if is_gated else [Tiles(2, 128, 1), Tiles(1, 128, 1)])]
    if problem.ragged is None:
        shapes.append(Tiles(2, 256, 2))
    most_parts = min(steps, target.multiprocessors) if problem.can_be_split else 1
    tiles, parts = min(((tiles, parts) for tiles in shapes for parts in range(1, most_parts + 1)), key=cycles)
    return with_stages(tiles, target), parts


def with_stages(tiles: Tiles, target: Target) -> Tiles:
    boxes = (target.shared_memory - _BOOKKEEPING_BYTES) // _BOX_BYTES - tiles.groups * STAGED_BOXES.value
    return tiles._replace(stages=boxes // (tiles.groups + tiles.columns // BOX_ROWS.value))
