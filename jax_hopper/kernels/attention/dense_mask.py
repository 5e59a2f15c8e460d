"""A dense mask, read once and reduced to one bit for each pair and one kind for each block of 64 by 64.

The kernel's only operand is the mask, so XLA runs it once for all the layers, and both directions, that share one.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jax_hopper.kernels.common.strided import Strided, address, divide, strided
from jax_hopper.spec.attention.params import Inputs, may_be_negative, with_nan_where
from jax_hopper.toolchain import launch
from jax_hopper.toolchain.target import Target

BLOCK = tl.constexpr(64)

# Summaries. The summary of several restrictions together is the least of theirs.
EMPTY, PARTIAL, FULL = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)

_READABLE = (jnp.bool_, jnp.bfloat16, jnp.float16, jnp.float32, jnp.int8, jnp.uint8, jnp.int32)


class Packed(NamedTuple):
    """Axes along which the mask is broadcast keep size 1."""

    by_query: jax.Array  # [*batch, heads, 2 * blocks of keys, queries]
    by_key: jax.Array  # [*batch, heads, 2 * blocks of queries, keys]
    kinds: jax.Array  # [*batch, heads, blocks of queries, blocks of keys]
    is_invalid: jax.Array  # As `kinds`: how many entries of the block are negative or NaN.


def in_bytes(mask: jax.Array) -> jax.Array:
    return jnp.where(mask >= 0, (mask != 0).astype(jnp.int8), -1)


def readable(mask: jax.Array) -> jax.Array:
    return mask if mask.dtype in _READABLE else in_bytes(mask)


def pack(target: Target, mask: jax.Array | None) -> Packed | None:
    if mask is None:
        return None
    *leading, queries, keys = mask.shape
    # In pairs, since a tile of 128 reads two blocks.
    query_blocks, key_blocks = (1 if size == 1 else 2 * triton.cdiv(size, 2 * BLOCK.value) for size in (queries, keys))
    rows = columns = BLOCK.value
    if is_small := min(queries, keys) > 1 and max(queries, keys) <= BLOCK.value:
        # There may be thousands of them, and a CTA takes as long over padding as over entries.
        query_blocks = key_blocks = 1
        rows, columns = (max(16, triton.next_power_of_2(size)) for size in (queries, keys))
    per_block = jax.ShapeDtypeStruct((*leading, query_blocks, key_blocks), jnp.int32)
    results = launch.launch(
        attention_pack_mask,
        target,
        ctas=math.prod(leading) * query_blocks * key_blocks,
        mask=strided(readable(mask).reshape(-1, 1, queries, keys), (math.prod(leading),)),
        lengths=(queries, keys // math.gcd(keys, 8)),
        counts=(query_blocks, key_blocks),
        outputs={
            "by_query": jax.ShapeDtypeStruct((*leading, 2 * key_blocks, query_blocks * rows), jnp.int32),
            "by_key": jax.ShapeDtypeStruct((*leading, 2 * query_blocks, key_blocks * columns), jnp.int32),
            "kinds": per_block,
            "is_invalid": per_block,
        },
        warps=max(1, rows * columns // 1024),
        ROWS=rows,
        COLUMNS=columns,
    )
    every_query, every_key = (slice(1 if size == 1 else None) for size in (queries, keys))
    by_query, by_key = results["by_query"][..., every_key, every_query], results["by_key"][..., every_query, every_key]
    if is_small:
        by_query, by_key = (jnp.pad(x, [(0, 0)] * len(leading) + [(0, 2), (0, 0)]) for x in (by_query, by_key))
    return Packed(by_query, by_key, results["kinds"], results["is_invalid"])


def with_mask_checked(packed: Packed | None, inputs: Inputs) -> Inputs:
    """As `params.with_mask_checked`, without another pass over the mask."""
    if packed is None or not may_be_negative(inputs.mask):
        return inputs
    return with_nan_where(inputs, packed.is_invalid.any((-2, -1)))


@triton.jit
def _place(column: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The word and the bit. Each 16 bits are the columns that one thread holds of a `wgmma` accumulator."""
    return column >> 2 & 1, (column & 2) * 8 + (column >> 3 & 7) * 2 + (column & 1)


@triton.jit
def _store_words(
    words: tl.tensor, stride: tl.tensor, allowed: tl.tensor, columns: tl.tensor, AXIS: tl.constexpr
) -> None:
    word, bit = _place(columns)
    for half in tl.static_range(2):
        places = words + half * stride + tl.arange(0, allowed.shape[1 - AXIS])
        tl.store(places, tl.sum(allowed * tl.where(word == half, 1 << bit, 0), AXIS))


@triton.jit
def attention_pack_mask(
    mask: Strided,
    lengths: tl.tuple,
    counts: tl.tuple,
    by_query: tl.tensor,
    by_key: tl.tensor,
    kinds: tl.tensor,
    is_invalid: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A CTA takes a block, or fewer rows and columns if those hold the whole mask."""
    query_blocks, key_blocks = counts
    rest, key_block = divide(tl.program_id(0), key_blocks)
    matrix, query_block = divide(rest, query_blocks)
    queries = query_block * ROWS + tl.arange(0, ROWS)[:, None]
    keys = key_block * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    # Rows past the end repeat the last, which leaves the summary as it would be without them.
    pointers = address(mask, matrix, 0, tl.minimum(queries, lengths[0] - 1), keys)
    if mask.has_columns:
        entries = tl.load(pointers, keys < lengths[1] * mask.alignment, 0.0)
    else:
        entries = tl.load(pointers)
    allowed = (entries.to(tl.float32) != 0).to(tl.int32) + tl.zeros([ROWS, COLUMNS], tl.int32)
    first = matrix.to(tl.int64) * query_blocks * key_blocks
    query_words = by_query + (2 * (first + key_block * query_blocks) + query_block) * ROWS
    key_words = by_key + (2 * (first + query_block * key_blocks) + key_block) * COLUMNS
    _store_words(query_words, query_blocks * ROWS, allowed, keys, 1)
    _store_words(key_words, key_blocks * COLUMNS, allowed, queries, 0)
    # One sum counts both kinds of entry.
    both = tl.sum(allowed + tl.where(entries.to(tl.float32) >= 0, 0, 1 << 16))
    count = both & 0xFFFF
    tl.store(kinds + tl.program_id(0), tl.where(count == 0, EMPTY, tl.where(count == BLOCK * BLOCK, FULL, PARTIAL)))
    tl.store(is_invalid + tl.program_id(0), both >> 16)


@triton.jit
def allows(
    words: Strided, batch: tl.tensor, head: tl.tensor, rows: tl.tensor, first: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    """For rows that exist, and columns from `first` that lie in one block or fill two."""
    word, bit = _place(columns)
    word += (columns - first) // BLOCK * 2 if columns.shape[1] > BLOCK else 0
    chosen = tl.load(address(words, batch, head, first // BLOCK * 2, rows))
    for other in tl.static_range(1, 4 if columns.shape[1] > BLOCK else 2):
        chosen = tl.where(word == other, tl.load(address(words, batch, head, first // BLOCK * 2 + other, rows)), chosen)
    return chosen >> bit & 1 != 0
