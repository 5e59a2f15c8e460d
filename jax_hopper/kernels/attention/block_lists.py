"""Lists the blocks that each tile visits, from their kinds. XLA would take a sort and several more launches."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jax_hopper.kernels.attention.dense_mask import EMPTY, FULL
from jax_hopper.kernels.common.strided import divide
from jax_hopper.toolchain import launch
from jax_hopper.toolchain.target import Target

_AT_ONCE = 1024  # Kinds, in a CTA.


class Lists(NamedTuple):
    """An entry is `2 * block + is_partial`. The blocks that are not empty come first, in order, and are counted.

    The empty ones follow, marked partial, so a kernel that must take one step can take it. Both arrays end in unwritten
    places, which give them the same `Strided` type at every length.
    """

    entries: jax.Array  # [..., tiles, blocks]
    counts: jax.Array  # [..., tiles]


def of(target: Target, kinds: jax.Array, transposed: bool = False) -> Lists:
    """`kinds` is [..., tiles, blocks], or [..., blocks, tiles] if transposed."""
    leading, (tiles, blocks) = kinds.shape[:-2], kinds.shape[:-3:-1] if transposed else kinds.shape[-2:]
    shapes = {"entries": (tiles + 1, blocks + 1 + blocks % 2), "counts": (tiles + -tiles % 8,)}
    run = 64 if blocks <= 128 else 256
    written = launch.launch(
        attention_list_blocks,
        target,
        ctas=math.prod(leading) * triton.cdiv(tiles, _AT_ONCE // run),
        kinds=kinds,
        sizes=(tiles, blocks, shapes["entries"][-1], *shapes["counts"]),
        strides=(1, tiles) if transposed else (blocks, 1),
        outputs={name: jax.ShapeDtypeStruct(leading + shape, jnp.int32) for name, shape in shapes.items()},
        TILES=_AT_ONCE // run,
        RUN=run,
    )
    return Lists(**written)


@triton.jit
def attention_list_blocks(
    kinds: tl.tensor,
    sizes: tl.tuple,
    strides: tl.tuple,
    entries: tl.tensor,
    counts: tl.tensor,
    TILES: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """A CTA takes so many tiles, and a run of each one's blocks at a time."""
    tiles, blocks, entries_length, counts_length = sizes
    matrix, group = divide(tl.program_id(0), tl.cdiv(tiles, TILES))
    matrix, tile = matrix.to(tl.int64), group * TILES + tl.arange(0, TILES)[:, None]
    kinds += matrix * tiles * blocks + tile.to(tl.int64) * strides[0]
    entries += (matrix * (tiles + 1) + tile) * entries_length
    count = tl.zeros([TILES, 1], tl.int32)
    for first in range(0, blocks, RUN):
        block = first + tl.arange(0, RUN)[None, :]
        kind = tl.load(kinds + block.to(tl.int64) * strides[1], (tile < tiles) & (block < blocks), EMPTY)
        count += tl.sum((kind != EMPTY).to(tl.int32), 1, keep_dims=True)
    tl.store(counts + matrix * counts_length + tile, count, tile < tiles)
    listed = tl.zeros_like(count)
    for first in range(0, blocks, RUN):
        block = first + tl.arange(0, RUN)[None, :]
        exists = (tile < tiles) & (block < blocks)
        kind = tl.load(kinds + block.to(tl.int64) * strides[1], exists, EMPTY)
        is_visited = (kind != EMPTY).to(tl.int32)
        so_far = listed + tl.cumsum(is_visited, 1)
        place = tl.where(kind != EMPTY, so_far - 1, count + block - so_far)
        tl.store(entries + place, 2 * block + (kind != FULL).to(tl.int32), exists)
        listed += tl.sum(is_visited, 1, keep_dims=True)
