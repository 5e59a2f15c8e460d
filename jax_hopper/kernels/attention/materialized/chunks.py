"""Takes a call through a chunk of its queries at a time, so that the stored blocks take bounded memory.

A chunk is some whole GQA groups or, if one is too large, some tiles of each head of one group.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl

from jax_hopper.kernels.attention.pointers import PointerOperand
from jax_hopper.kernels.common.strided import divide

BLOCK = tl.constexpr(128)

type Arrays = dict[str, jax.Array]


class Chunk(NamedTuple):
    number: Any  # An array of one.
    groups: int
    tiles: int  # Of each head.
    group_size: int
    key_blocks: int
    all_groups: int
    all_tiles: int


def of(batch_heads: int, group_size: int, lengths: tuple[int, int], most_blocks: int, fewest_tiles: int) -> Chunk:
    """Chunks are equally large. Very long rows pass `most_blocks`, since `fewest_tiles` are needed to fill the GPU."""
    (tiles, key_blocks), groups = (triton.cdiv(x, BLOCK.value) for x in lengths), batch_heads // group_size
    most_tiles = triton.cdiv(max(most_blocks // key_blocks, fewest_tiles), group_size)

    def even(whole: int, most: int) -> int:
        return triton.cdiv(whole, triton.cdiv(whole, max(most, 1)))

    return Chunk(
        None, even(groups, most_tiles // tiles), even(tiles, most_tiles), group_size, key_blocks, groups, tiles
    )


def tile_count(chunk: Chunk) -> int:
    return chunk.groups * chunk.group_size * chunk.tiles


def stored_type(chunk: Chunk, rows: int, dtype: Any) -> jax.ShapeDtypeStruct:
    """Of an array with so many rows for each block of a chunk."""
    return jax.ShapeDtypeStruct((tile_count(chunk), chunk.key_blocks, rows, BLOCK.value), dtype)


def blocks_type(chunk: Chunk, query: PointerOperand) -> jax.ShapeDtypeStruct:
    """Of blocks that are rounded or split as the query is."""
    return stored_type(chunk, query.terms.value * BLOCK.value, query.base.dtype)


def for_each(chunk: Chunk, step: Callable[[Chunk, Arrays], Arrays], results: Arrays) -> Arrays:
    """Each step updates the results in place."""
    count = math.prod(map(triton.cdiv, (chunk.all_groups, chunk.all_tiles), (chunk.groups, chunk.tiles)))

    def body(number: jax.Array, results: Arrays) -> Arrays:
        return step(chunk._replace(number=jnp.reshape(number, 1)), results)

    return jax.lax.fori_loop(np.int32(0), np.int32(count), body, results)


@triton.jit
def corner(chunk: Chunk) -> tuple[tl.tensor, tl.tensor]:
    """Its first group and its first tile."""
    outer, inner = divide(tl.load(chunk.number), tl.cdiv(chunk.all_tiles, chunk.tiles))
    return outer * chunk.groups, inner * chunk.tiles


@triton.jit
def query_tile(chunk: Chunk, query: PointerOperand, index: tl.tensor) -> tuple[tl.tensor, ...]:
    """Whether the tile exists, and its batch, head and number. A group's late tiles go first, which is LPT order."""
    first_group, first_tile = corner(chunk)
    rest, offset = divide(index, chunk.group_size)
    group, rank = divide(rest, chunk.tiles)
    batch, head = divide((first_group + group) * chunk.group_size + offset, query.heads)
    tile = first_tile + chunk.tiles - 1 - rank
    return (first_group + group < chunk.all_groups) & (tile < chunk.all_tiles), batch, head, tile


@triton.jit
def first_block(chunk: Chunk, query: PointerOperand, batch: tl.tensor, head: tl.tensor) -> tl.tensor:
    """A head's block is stored at this, plus its tile times `key_blocks`, plus its number among those."""
    first_group, first_tile = corner(chunk)
    own_head = batch * query.heads + head - first_group * chunk.group_size
    return (own_head * chunk.tiles - first_tile).to(tl.int64) * chunk.key_blocks


@triton.jit
def step_of(index: tl.tensor, DEPTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """For a loop that takes blocks `DEPTH` columns at a time: which of the blocks, and which of its columns."""
    step, rank = divide(index, BLOCK // DEPTH)
    return step, rank * DEPTH


@triton.jit
def _pointers(stored: tl.tensor, index: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return stored + index * (BLOCK * BLOCK) + (rows[:, None] * BLOCK + columns[None, :])


@triton.jit
def store(stored: tl.tensor, block: tl.tensor, terms: tl.tuple) -> None:
    """Each term is queries by keys."""
    lanes = tl.arange(0, BLOCK)
    for term in tl.static_range(len(terms)):
        tl.store(_pointers(stored, block * len(terms) + term, lanes, lanes), terms[term])


@triton.jit
def load(stored: tl.tensor, block: tl.tensor, rows: tl.tensor, columns: tl.tensor, TERMS: tl.constexpr) -> tl.tuple:
    terms: tl.tuple = ()
    for term in tl.static_range(TERMS):
        terms += (tl.load(_pointers(stored, block * TERMS + term, rows, columns)),)
    return terms
