"""Who sees whom. It gives every kernel the blocks to visit, those among them that need a mask, and the mask.

A kernel owns a tile of rows and visits blocks of columns. Rows are queries, or keys if the view is transposed.
"""

from typing import NamedTuple

import jax.numpy as jnp
import triton
import triton.language as tl

from jax_hopper.kernels.attention import blocks, dense_mask
from jax_hopper.kernels.attention.positions import look_up, per_position
from jax_hopper.kernels.attention.problem import Inputs, Options, lengths
from jax_hopper.kernels.strided import Strided, address, strided
from jax_hopper.toolchain.target import Target


class Visibility(NamedTuple):
    # The band: row i sees column j only if both exist and -behind <= j - i <= ahead.
    rows: int
    columns: int
    behind: int
    ahead: int
    # Restrictions known at run time.
    key_start: Strided | None
    key_stop: Strided | None
    query_segments: Strided | None
    key_segments: Strided | None
    mask: Strided | None
    # With any of them, each tile has a list of blocks. Without, its blocks follow from the band.
    lists: Strided | None = None
    counts: Strided | None = None
    transposed: tl.constexpr = tl.constexpr(False)


def restrictions(target: Target, options: Options, inputs: Inputs, batch: tuple[int, ...]) -> Visibility:
    """Enough to mask a block, but not to plan a tile."""
    queries, keys = lengths(options, inputs)
    return Visibility(
        queries,
        keys,
        *blocks.reach(options, queries, keys),
        per_position(inputs.key_start, queries, batch),
        per_position(blocks.key_stops(options, inputs), queries, batch),
        per_position(inputs.query_segments, queries, batch),
        per_position(inputs.key_segments, keys, batch),
        None if inputs.mask is None else strided(dense_mask.pack(target, inputs.mask).by_query, batch),
    )


def describe(
    target: Target, options: Options, inputs: Inputs, batch: tuple[int, ...], tile: tuple[int, int], transposed: bool
) -> Visibility:
    """`tile` is queries by keys, whichever are the rows."""
    view = restrictions(target, options, inputs, batch)
    if any(field is not None for field in (view.key_start, view.key_stop, view.query_segments, view.mask)):
        summaries = blocks.classify(target, options, inputs, tile)
        lists, counts = blocks.visiting_lists(summaries.swapaxes(-1, -2) if transposed else summaries)
        # Spare rows and columns, so that short sequences need no cubin of their own.
        spare = [(0, 0)] * (lists.ndim - 2) + [(0, 1), (0, 1 + lists.shape[-1] % 2)]
        counts = jnp.maximum(counts, 1)
        view = view._replace(
            lists=strided(jnp.pad(lists, spare), batch), counts=per_position(counts, counts.shape[-1], batch)
        )
    if transposed:
        mask = None if inputs.mask is None else strided(dense_mask.pack(target, inputs.mask).by_key, batch)
        view = view._replace(rows=view.columns, columns=view.rows, behind=view.ahead, ahead=view.behind, mask=mask)
    return view._replace(transposed=tl.constexpr(transposed))


def is_even(view: Visibility) -> bool:
    """Whether every tile visits every block."""
    return view.lists is None and view.behind >= view.rows and view.ahead >= view.columns


@triton.jit
def span(view: Visibility, row: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A row's columns in the band. Both ends rise with the row, so a tile's first and last row bound the rest."""
    return tl.maximum(row - view.behind, 0), tl.minimum(row + view.ahead + 1, view.columns)


@triton.jit
def own_span(view: Visibility, batch: tl.tensor, rows: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """As `span`, but empty for a row that does not exist, and within the range of a row that is a query."""
    start, stop = span(view, rows)
    if not view.transposed:
        if view.key_start is not None:
            start = tl.maximum(start, look_up(view.key_start, batch, 0, rows))
        if view.key_stop is not None:
            stop = tl.minimum(stop, look_up(view.key_stop, batch, 0, rows))
    return start, tl.where(rows < view.rows, stop, 0)


@triton.jit
def plan(
    view: Visibility, batch: tl.tensor, head: tl.tensor, tile: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A cursor for `visit`, and how many blocks the tile visits.

    A tile that sees nothing visits one block all the same. It is wholly hidden, and gives the rows their zeros.
    """
    if view.lists is not None:
        cursor = address(view.lists, batch, head, tile, 0)
        count = look_up(view.counts, batch, head, tile)
    else:
        start = span(view, tile * ROWS)[0]
        stop = span(view, tl.minimum((tile + 1) * ROWS, view.rows) - 1)[1]
        cursor = tl.where(start < stop, start // COLUMNS, 0)
        count = tl.where(start < stop, (stop + COLUMNS - 1) // COLUMNS - cursor, 1)
    return cursor, count


@triton.jit
def visit(
    view: Visibility, cursor: tl.tensor, index: tl.tensor, tile: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The block's first column, and whether it is an edge: one in which some row that exists misses some column."""
    if view.lists is not None:
        entry = tl.load(cursor + index)
        column = (entry >> 1) * COLUMNS
        is_edge = entry & 1 != 0
    else:
        column = (cursor + index) * COLUMNS
        last_start = span(view, tl.minimum((tile + 1) * ROWS, view.rows) - 1)[0]
        is_edge = (column < last_start) | (span(view, tile * ROWS)[1] < column + COLUMNS)
    return column, is_edge


@triton.jit
def hide_by_position(
    view: Visibility, batch: tl.tensor, rows: tl.tensor, columns: tl.tensor, scores: tl.tensor
) -> tl.tensor:
    """Applies the restrictions other than `own_span` and the mask."""
    if view.transposed:
        if view.key_start is not None:
            scores = tl.where(rows >= look_up(view.key_start, batch, 0, columns), scores, float("-inf"))
        if view.key_stop is not None:
            scores = tl.where(rows < look_up(view.key_stop, batch, 0, columns), scores, float("-inf"))
    if view.query_segments is not None:
        row_ids = look_up(view.key_segments if view.transposed else view.query_segments, batch, 0, rows)
        column_ids = look_up(view.query_segments if view.transposed else view.key_segments, batch, 0, columns)
        scores = tl.where((row_ids == column_ids) & (row_ids >= 0), scores, float("-inf"))
    return scores


@triton.jit
def hide(
    view: Visibility,
    batch: tl.tensor,
    head: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    columns: tl.tensor,
    scores: tl.tensor,
) -> tl.tensor:
    """Applies every restriction to at most 64 columns from `first`."""
    start, stop = own_span(view, batch, rows)
    visible = (start <= columns) & (columns < stop)
    if view.mask is not None:
        visible &= dense_mask.allows(view.mask, batch, head, tl.minimum(rows, view.rows - 1), first, columns)
    return hide_by_position(view, batch, rows, columns, tl.where(visible, scores, float("-inf")))
