"""The block mask. It gives every kernel the blocks to visit, those among them that need a mask, and the mask.

A kernel owns a tile of rows and visits blocks of columns. Rows are queries, or keys if the mask is transposed.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from jax_hopper.kernels.attention import block_lists, block_sparsity, dense_mask, mods
from jax_hopper.kernels.attention.lookups import look_up, per_position
from jax_hopper.kernels.attention.summaries import Summary
from jax_hopper.kernels.common.strided import Strided, address, strided
from jax_hopper.spec.attention.params import Inputs, Options, lengths
from jax_hopper.toolchain.target import Target


class BlockMask(NamedTuple):
    # The window: row i sees column j only if both exist and -left <= j - i <= right.
    rows: int
    columns: int
    left: int
    right: int
    # Restrictions known at run time.
    key_start: Strided | None
    key_stop: Strided | None
    query_segments: Strided | None
    key_segments: Strided | None
    dense: Strided | None
    mod: mods.Function | None = None
    # With any of them, each tile has a list of blocks. Without, its blocks follow from the window.
    lists: Strided | None = None
    counts: Strided | None = None
    transposed: tl.constexpr = tl.constexpr(False)


def elementwise(summary: Summary, options: Options, inputs: Inputs, batch: tuple[int, ...]) -> BlockMask:
    """Enough to mask a block, but not to list a tile's blocks."""
    queries, keys = lengths(options, inputs)
    return BlockMask(
        queries,
        keys,
        *block_sparsity.window(options, queries, keys),
        per_position(inputs.key_start, queries, batch),
        per_position(block_sparsity.key_stops(options, inputs), queries, batch),
        per_position(inputs.query_segments, queries, batch),
        per_position(inputs.key_segments, keys, batch),
        None if summary.packed is None else strided(summary.packed.by_query, batch),
        mods.function_of(options.mask_mod, inputs, batch),
    )


def for_tiles(
    target: Target,
    summary: Summary,
    options: Options,
    inputs: Inputs,
    batch: tuple[int, ...],
    tile: tuple[int, int],
    transposed: bool,
) -> BlockMask:
    """`tile` is queries by keys, whichever are the rows."""
    mask = elementwise(summary, options, inputs, batch)
    if block_sparsity.is_traced(options, inputs):
        kinds = block_sparsity.classify(summary, options, inputs, tile)
        if transposed and options.score_mod is not None and mask.rows % tile[0]:
            # For a query past the end, the function may give NaN.
            kinds = kinds.at[..., -1, :].min(dense_mask.PARTIAL.value)
        entries, counts = block_lists.of(target, kinds, transposed)
        mask = mask._replace(lists=strided(entries, batch), counts=strided(counts[..., None, :], batch))
    if transposed:
        dense = None if summary.packed is None else strided(summary.packed.by_key, batch)
        mask = mask._replace(rows=mask.columns, columns=mask.rows, left=mask.right, right=mask.left, dense=dense)
    return mask._replace(transposed=tl.constexpr(transposed))


@triton.jit
def span(mask: BlockMask, row: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A row's columns in the window. Both ends rise with the row, so a tile's first and last row bound the rest."""
    return tl.maximum(row - mask.left, 0), tl.minimum(row + mask.right + 1, mask.columns)


@triton.jit
def visible_range(
    mask: BlockMask, batch: tl.tensor, head: tl.tensor, tile: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A cursor for `block_at`, and how many blocks the tile sees."""
    if mask.lists is not None:
        cursor = address(mask.lists, batch, head, tile, 0)
        count = look_up(mask.counts, batch, head, tile)
    else:
        start = span(mask, tile * ROWS)[0]
        stop = span(mask, tl.minimum((tile + 1) * ROWS, mask.rows) - 1)[1]
        cursor = tl.where(start < stop, start // COLUMNS, 0)
        count = tl.where(start < stop, (stop + COLUMNS - 1) // COLUMNS - cursor, 0)
    return cursor, count


@triton.jit
def block_range(
    mask: BlockMask, batch: tl.tensor, head: tl.tensor, tile: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """As `visible_range`, but a tile that sees nothing visits one empty block, which gives its rows their zeros."""
    cursor, count = visible_range(mask, batch, head, tile, ROWS, COLUMNS)
    return cursor, tl.maximum(count, 1)


@triton.jit
def block_at(
    mask: BlockMask, cursor: tl.tensor, index: tl.tensor, tile: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The block's first column, and whether it is partial: some row that exists misses some column of it."""
    if mask.lists is not None:
        entry = tl.load(cursor + index)
        column = (entry >> 1) * COLUMNS
        is_partial = entry & 1 != 0
    else:
        column = (cursor + index) * COLUMNS
        last_start = span(mask, tl.minimum((tile + 1) * ROWS, mask.rows) - 1)[0]
        is_partial = (column < last_start) | (span(mask, tile * ROWS)[1] < column + COLUMNS)
    return column, is_partial


@triton.jit
def steps_before(mask: BlockMask, cursor: tl.tensor, count: tl.tensor, block: tl.tensor) -> tl.tensor:
    """How many of a `visible_range` come before a block."""
    if mask.lists is not None:
        low, high = tl.zeros_like(count), count
        while low < high:
            middle = (low + high) // 2
            is_before = tl.load(cursor + middle) >> 1 < block
            low, high = tl.where(is_before, middle + 1, low), tl.where(is_before, high, middle)
    else:
        low = tl.minimum(tl.maximum(block - cursor, 0), count)
    return low


@triton.jit
def apply(mask: BlockMask, place: tl.tuple, rows: tl.tensor, columns: tl.tensor, scores: tl.tensor) -> tl.tensor:
    """Applies every restriction to at most 128 columns. `place` is the batch, the head and the first of them."""
    batch, head, first = place
    start, stop = span(mask, rows)
    stop = tl.where(rows < mask.rows, stop, 0)
    if mask.transposed:
        queries, keys = columns, rows
        if mask.key_start is not None:
            scores = tl.where(keys >= look_up(mask.key_start, batch, 0, queries), scores, float("-inf"))
        if mask.key_stop is not None:
            scores = tl.where(keys < look_up(mask.key_stop, batch, 0, queries), scores, float("-inf"))
    else:
        queries, keys = rows, columns
        if mask.key_start is not None:
            start = tl.maximum(start, look_up(mask.key_start, batch, 0, queries))
        if mask.key_stop is not None:
            stop = tl.minimum(stop, look_up(mask.key_stop, batch, 0, queries))
    visible = (start <= columns) & (columns < stop)
    if mask.dense is not None:
        visible &= dense_mask.allows(mask.dense, batch, head, tl.minimum(rows, mask.rows - 1), first, columns)
    if mask.query_segments is not None:
        ids = look_up(mask.query_segments, batch, 0, queries)
        visible &= (ids == look_up(mask.key_segments, batch, 0, keys)) & (ids >= 0)
    if mask.mod is not None:
        visible &= mods.shows(mask.mod, (batch, head, queries, keys))
    return tl.where(visible, scores, float("-inf"))
