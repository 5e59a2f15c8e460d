"""Sorts blocks of 64 by 64 into those that a `mask_mod` hides, shows and cuts, with no array of all the pairs.

Interval arithmetic, in XLA, settles most blocks from the least and the greatest of each operand. A kernel evaluates the
function on the others. Both run once for all the sequences and heads that the function does not tell apart.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jax_hopper.kernels.attention import mods
from jax_hopper.kernels.attention.dense_mask import BLOCK, EMPTY, FULL, PARTIAL
from jax_hopper.kernels.common import scalar
from jax_hopper.kernels.common.strided import divide
from jax_hopper.spec.attention.params import Inputs, Mod, axes_of
from jax_hopper.spec.scalar import intervals
from jax_hopper.spec.scalar.program import Program
from jax_hopper.toolchain import launch
from jax_hopper.toolchain.target import Target

# So many rows of blocks, and so many blocks of each, are searched at once.
_MOST_ROWS, _RUN = tl.constexpr(16), tl.constexpr(128)


class MaskBlocks(NamedTuple):
    """The batch axes and the heads keep size 1 where the function does not read them."""

    kinds: jax.Array  # [*batch, heads, blocks of queries, blocks of keys]
    queries: jax.Array  # [*batch, T] bools: whether the function shows it any key, in any head.
    keys: jax.Array


def in_blocks(values: jax.Array, block: int) -> jax.Array:
    """Splits the last axis into blocks. Its last entry fills up the last of them."""
    padded = jnp.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % block)], mode="edge")
    return padded.reshape(*values.shape[:-1], -1, block)


def estimate(mod: Mod, inputs: Inputs, lengths: tuple[int, int]) -> jax.Array:
    """The kinds, by intervals alone. A block may be called partial needlessly."""

    def interval(name: str) -> intervals.Interval:
        array, axis = inputs.given()[name], axes_of(name)[-1]
        blocks = in_blocks(array, BLOCK.value)
        ends = (array, array) if axis == "entries" else (blocks.min(-1), blocks.max(-1))
        return intervals.Interval(*(jnp.expand_dims(x, -1 if axis == "queries" else -2) for x in ends))

    assert isinstance(mod.value, Program)
    every, some = intervals.bounds(mod.value, [interval(name) for name in mod.operands])
    kinds = jnp.where(every, FULL.value, jnp.where(some, PARTIAL.value, EMPTY.value)).astype(jnp.int32)
    shapes = (inputs.given()[name].shape[:-1] for name in mod.operands)
    matrices = jnp.broadcast_shapes((1,) * (inputs.query.ndim - 2), *shapes)
    return jnp.broadcast_to(kinds, (*matrices, *(triton.cdiv(length, BLOCK.value) for length in lengths)))


def classify(target: Target, mod: Mod, inputs: Inputs, lengths: tuple[int, int]) -> MaskBlocks:
    kinds = estimate(mod, inputs, lengths)
    *batch, heads, query_blocks, key_blocks = kinds.shape
    # A flag for each query, key and whole block of keys that is shown. Being one array, they are zeroed together.
    ends = BLOCK.value * query_blocks, BLOCK.value * (query_blocks + key_blocks)
    # Most rows have little to settle, and few of these CTAs fit on an SM. So there is no gain in many waves.
    rows_each = min(triton.cdiv(math.prod(kinds.shape[:-1]), 2 * target.multiprocessors), _MOST_ROWS.value)
    written = launch.launch(
        attention_classify_blocks,
        target,
        ctas=math.prod(kinds.shape[:-2]) * triton.cdiv(query_blocks, rows_each),
        function=mods.function_of(mod, inputs, tuple(batch)),
        sizes=(heads, *lengths, query_blocks, key_blocks, rows_each),
        kinds=kinds,
        flags=jnp.zeros((*batch, ends[1] + key_blocks), jnp.int32),
        outputs={},
        updates=("kinds", "flags"),
    )
    queries, keys, blocks = (x != 0 for x in jnp.split(written["flags"], ends, -1))
    keys |= jnp.repeat(blocks, BLOCK.value, -1)
    return MaskBlocks(written["kinds"], queries[..., : lengths[0]], keys[..., : lengths[1]])


@triton.jit
def attention_classify_blocks(function: mods.Function, sizes: tl.tuple, kinds: tl.tensor, flags: tl.tensor) -> None:
    """A CTA settles the partial blocks of some rows of blocks. Those that share a key all store the same 1 for it."""
    heads, length, key_length, query_blocks, key_blocks, rows_each = sizes
    matrix, group = divide(tl.program_id(0), tl.cdiv(query_blocks, rows_each))
    batch, head = divide(matrix, heads)
    kinds += matrix.to(tl.int64) * query_blocks * key_blocks
    shown_queries = flags + batch.to(tl.int64) * ((query_blocks + key_blocks) * BLOCK + key_blocks)
    shown_keys = shown_queries + query_blocks * BLOCK
    places, own = tl.arange(0, BLOCK), tl.arange(0, _MOST_ROWS)[:, None]
    rows = group * rows_each + own
    exist = (own < rows_each) & (rows < query_blocks)
    for first in range(0, key_blocks, _RUN):
        blocks = first + tl.arange(0, _RUN)[None, :]
        estimates = tl.load(kinds + rows.to(tl.int64) * key_blocks + blocks, exist & (blocks < key_blocks), EMPTY)
        tl.store(shown_keys + key_blocks * BLOCK + blocks, 1, tl.max(estimates, 0, keep_dims=True) == FULL)
        tl.store(shown_queries + rows * BLOCK + places[None, :], 1, tl.max(estimates, 1, keep_dims=True) == FULL)
        END: tl.constexpr = _MOST_ROWS * _RUN
        waiting = tl.where(estimates == PARTIAL, own * _RUN + blocks - first, END)
        index = tl.min(waiting)
        while index < END:
            row, block = group * rows_each + index // _RUN, first + index % _RUN
            # Positions past an end repeat the last, which leaves the summary as it would be without them.
            queries = tl.minimum(row * BLOCK + places, length - 1)[:, None]
            keys = tl.minimum(block * BLOCK + places, key_length - 1)[None, :]
            shown = scalar.evaluate(function.value, mods.arguments(function, (batch, head, queries, keys)))
            shown = shown.to(tl.int32) + tl.zeros([BLOCK, BLOCK], tl.int32)
            by_query = tl.sum(shown, 1)
            count = tl.sum(by_query)
            kind = tl.where(count == 0, EMPTY, tl.where(count == BLOCK * BLOCK, FULL, PARTIAL))
            tl.store(kinds + row.to(tl.int64) * key_blocks + block, kind)
            tl.store(shown_queries + row * BLOCK + places, 1, by_query > 0)
            tl.store(shown_keys + block * BLOCK + places, 1, tl.sum(shown, 0) > 0)
            index = tl.min(tl.where(waiting > index, waiting, END))
