"""Which tile of the result each ticket stands for, and over what stretch of the depth it sums."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jax_hopper.kernels.matmul.problem import Problem, group_bounds
from jax_hopper.kernels.strided import Strided, address, divide, strided

# The tiles that run at one time fill a band of so many rows, whose operands then share L2.
_BAND_ROWS = 2048
# Positions and tickets are 32-bit, and overshoot by a tile or by the number of blocks.
_MOST = 2**30
_SMALLEST_TILE = 32


class Plan(NamedTuple):
    tiles: int
    row_tiles: int
    column_tiles: int
    band: int
    parts: int
    rows: int
    depth: int
    part_depth: int
    # For each tile of ragged rows: its first row, where its group stops, and its group, or -1 past the last one.
    row_groups: Strided | None
    # For each group of a ragged depth: where it starts and stops.
    depth_groups: Strided | None


class Tile(NamedTuple):
    """It is idle if `row >= row_stop`, and all zeros if `start == stop`."""

    batch: tl.tensor
    group: tl.tensor  # Which right matrix it reads.
    part: tl.tensor  # Which result it writes.
    row: tl.tensor
    row_stop: tl.tensor
    column: tl.tensor
    start: tl.tensor
    stop: tl.tensor


def why_too_large(problem: Problem) -> str | None:
    *stacked, rows, columns = problem.shape
    row_tiles = triton.cdiv(rows, _SMALLEST_TILE) + problem.inputs.right.shape[-3] * (problem.ragged == "rows")
    largest = max(rows, columns, problem.depth, math.prod(stacked) * row_tiles * triton.cdiv(columns, _SMALLEST_TILE))
    return (
        f"takes fewer than {_MOST} rows, columns, terms in a sum or tiles, got {largest}" if largest >= _MOST else None
    )


def describe(problem: Problem, rows: int, columns: int, step: int) -> Plan:
    """For tiles of `rows` by `columns`, that advance along the depth by `step`."""
    (parts, height, width), sizes = problem.shape[-3:], problem.inputs.group_sizes
    row_tiles, column_tiles = triton.cdiv(height, rows), triton.cdiv(width, columns)
    row_groups = depth_groups = None
    if sizes is not None and problem.ragged == "rows":
        # Each group may end in a partial tile. The rows past the last group are one more.
        row_tiles = min(height // rows + sizes.shape[-1] + 1, height)
        row_groups = _table(_row_tiles(sizes, height, rows, row_tiles), problem.batch)
    elif sizes is not None:
        bounds = group_bounds(sizes, problem.depth)
        depth_groups = _table((bounds[..., :-1], bounds[..., 1:]), problem.batch)
    tiles = math.prod(problem.batch) * parts * row_tiles * column_tiles
    band = min(_BAND_ROWS // rows, row_tiles)
    part_depth = triton.cdiv(problem.depth, parts * step) * step
    return Plan(
        tiles, row_tiles, column_tiles, band, parts, height, problem.depth, part_depth, row_groups, depth_groups
    )


def _row_tiles(sizes: jax.Array, height: int, rows: int, count: int) -> tuple[jax.Array, ...]:
    starts = group_bounds(sizes, height)
    stops = jnp.concatenate([starts[..., 1:], jnp.full_like(starts[..., :1], height)], -1)
    own_tiles = (stops - starts + rows - 1) // rows
    groups = jnp.arange(sizes.shape[-1] + 1, dtype=jnp.int32)
    # Of each tile within each group. A tile lies in one group at most, and is idle if in none.
    ranks = jnp.arange(count, dtype=jnp.int32)[:, None] - (jnp.cumsum(own_tiles, -1) - own_tiles)[..., None, :]
    inside = (ranks >= 0) & (ranks < own_tiles[..., None, :])
    facts = (starts[..., None, :] + ranks * rows, stops[..., None, :], jnp.where(groups < groups[-1], groups, -1))
    return tuple(jnp.sum(jnp.where(inside, fact, 0), -1, jnp.int32) for fact in facts)


def _table(columns: tuple[jax.Array, ...], batch: tuple[int, ...]) -> Strided:
    return strided(jnp.stack(columns, -1)[..., None, :], batch)


@triton.jit
def _entry(table: Strided, batch: tl.tensor, index: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    return tl.load(address(table, batch, index, 0, COLUMN))


@triton.jit
def locate(plan: Plan, ticket: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Tile:
    matrix, place = divide(ticket, plan.row_tiles * plan.column_tiles)
    batch, part = divide(matrix, plan.parts)
    band, place = divide(place, plan.band * plan.column_tiles)
    column_tile, row_tile = divide(place, tl.minimum(plan.band, plan.row_tiles - band * plan.band))
    row_tile += band * plan.band
    # Odd bands run backwards, and so begin on the columns that L2 still holds.
    column_tile = tl.where(band % 2 == 1, plan.column_tiles - 1 - column_tile, column_tile)

    group, row, row_stop = part * 0, row_tile * ROWS, plan.rows
    start = tl.minimum(part * plan.part_depth, plan.depth)
    stop = start + tl.minimum(plan.part_depth, plan.depth - start)
    if plan.row_groups is not None:
        row, row_stop = _entry(plan.row_groups, batch, row_tile, 0), _entry(plan.row_groups, batch, row_tile, 1)
        group = _entry(plan.row_groups, batch, row_tile, 2)
        start, group = tl.where(group < 0, stop, start), tl.maximum(group, 0)
    if plan.depth_groups is not None:
        start, stop = _entry(plan.depth_groups, batch, part, 0), _entry(plan.depth_groups, batch, part, 1)
    return Tile(batch, group, part, row, row_stop, column_tile * COLUMNS, start, stop)
