"""Which tile of the result each tile index stands for, and over what range of K it sums."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jax_hopper.kernels.common.strided import Strided, address, divide, strided
from jax_hopper.spec.matmul.params import MatmulSpec, group_bounds, group_tiles

# The tiles that run at one time fill a swizzle group of so many rows, whose operands then share L2.
_SWIZZLE_ROWS = 2048
# Positions and tile indices are 32-bit, and overshoot by a tile or by the number of CTAs.
_MOST = 2**30
_SMALLEST_TILE = 32


class Schedule(NamedTuple):
    tiles: int
    row_tiles: int
    column_tiles: int
    swizzle: int
    splits: int
    rows: int
    k: int
    k_per_split: int
    # For each tile of ragged rows: its first row, where its group stops, and its group, or -1 past the last one.
    row_groups: Strided | None
    # For each group of a ragged K: where it starts and stops.
    k_groups: Strided | None


class WorkTile(NamedTuple):
    """It is idle if `row >= row_stop`, and all zeros if `start == stop`."""

    batch: tl.tensor
    group: tl.tensor  # Which matrix of `rhs` it reads.
    split: tl.tensor  # Which result it writes.
    row: tl.tensor
    row_stop: tl.tensor
    column: tl.tensor
    start: tl.tensor
    stop: tl.tensor


def why_too_large(spec: MatmulSpec) -> str | None:
    *stacked, rows, columns = spec.shape
    row_tiles = triton.cdiv(rows, _SMALLEST_TILE) + spec.inputs.rhs.shape[-3] * (spec.ragged == "rows")
    largest = max(rows, columns, spec.k, math.prod(stacked) * row_tiles * triton.cdiv(columns, _SMALLEST_TILE))
    return f"takes fewer than {_MOST} rows, columns, terms of K or tiles, got {largest}" if largest >= _MOST else None


def make_schedule(spec: MatmulSpec, rows: int, columns: int, step: int) -> Schedule:
    """For tiles of `rows` by `columns`, that advance along K by `step`."""
    (splits, height, width), sizes = spec.shape[-3:], spec.inputs.group_sizes
    row_tiles, column_tiles = triton.cdiv(height, rows), triton.cdiv(width, columns)
    row_groups = k_groups = None
    if sizes is not None and spec.ragged == "rows":
        # Each group may end in a partial tile. The rows past the last group are one more.
        row_tiles = min(height // rows + sizes.shape[-1] + 1, height)
        row_groups = _table(_row_tiles(sizes, height, rows, row_tiles), spec.batch)
    elif sizes is not None:
        bounds = group_bounds(sizes, spec.k)
        k_groups = _table((bounds[..., :-1], bounds[..., 1:]), spec.batch)
    tiles = math.prod(spec.batch) * splits * row_tiles * column_tiles
    swizzle = min(_SWIZZLE_ROWS // rows, row_tiles)
    k_per_split = triton.cdiv(spec.k, splits * step) * step
    return Schedule(tiles, row_tiles, column_tiles, swizzle, splits, height, spec.k, k_per_split, row_groups, k_groups)


def _row_tiles(sizes: jax.Array, height: int, rows: int, count: int) -> tuple[jax.Array, ...]:
    starts = group_bounds(sizes, height)
    stops = jnp.concatenate([starts[..., 1:], jnp.full_like(starts[..., :1], height)], -1)
    groups = jnp.arange(sizes.shape[-1] + 1, dtype=jnp.int32)
    return tuple(group_tiles(starts, stops, rows, count, jnp.where(groups < groups[-1], groups, -1)))


def _table(columns: tuple[jax.Array, ...], batch: tuple[int, ...]) -> Strided:
    return strided(jnp.stack(columns, -1)[..., None, :], batch)


@triton.jit
def _entry(table: Strided, batch: tl.tensor, index: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    return tl.load(address(table, batch, index, 0, COLUMN))


@triton.jit
def locate(schedule: Schedule, tile_index: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> WorkTile:
    matrix, place = divide(tile_index, schedule.row_tiles * schedule.column_tiles)
    batch, split = divide(matrix, schedule.splits)
    swizzle_group, place = divide(place, schedule.swizzle * schedule.column_tiles)
    height = tl.minimum(schedule.swizzle, schedule.row_tiles - swizzle_group * schedule.swizzle)
    column_tile, row_tile = divide(place, height)
    row_tile += swizzle_group * schedule.swizzle
    # Odd groups run backwards, and so begin on the columns that L2 still holds.
    column_tile = tl.where(swizzle_group % 2 == 1, schedule.column_tiles - 1 - column_tile, column_tile)

    group, row, row_stop = split * 0, row_tile * ROWS, schedule.rows
    start = tl.minimum(split * schedule.k_per_split, schedule.k)
    stop = start + tl.minimum(schedule.k_per_split, schedule.k - start)
    if schedule.row_groups is not None:
        row, row_stop = _entry(schedule.row_groups, batch, row_tile, 0), _entry(schedule.row_groups, batch, row_tile, 1)
        group = _entry(schedule.row_groups, batch, row_tile, 2)
        start, group = tl.where(group < 0, stop, start), tl.maximum(group, 0)
    if schedule.k_groups is not None:
        start, stop = _entry(schedule.k_groups, batch, split, 0), _entry(schedule.k_groups, batch, split, 1)
    return WorkTile(batch, group, split, row, row_stop, column_tile * COLUMNS, start, stop)
