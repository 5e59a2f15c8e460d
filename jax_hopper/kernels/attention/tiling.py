"""Tile shapes for each kernel, from the head sizes and the GPU's shared memory."""

from typing import Any, Literal, NamedTuple

import triton
import triton.language as tl

from jax_hopper.kernels.attention import pointers
from jax_hopper.kernels.attention.pointers import PointerOperand
from jax_hopper.kernels.common.strided import divide
from jax_hopper.spec.attention.params import Inputs, Options
from jax_hopper.toolchain.target import Target

type Kernel = Literal["forward", "remainder", "query", "key_value", "bias"]


class TileConfig(NamedTuple):
    own: int  # Rows of the tile that a CTA keeps: queries, or keys for their gradient.
    visited: int  # At most 64, the width of a packed mask's blocks.
    warps: int
    stages: int


_LARGEST_FIRST = (
    TileConfig(64, 64, 4, 3),
    TileConfig(64, 64, 4, 2),
    TileConfig(64, 32, 4, 2),
    TileConfig(32, 32, 4, 2),
    TileConfig(32, 16, 4, 2),
)
_SMALLEST = TileConfig(16, 16, 4, 1)


def choose(kernel: Kernel, target: Target, widths: tuple[int, int], precision: str | None) -> TileConfig:
    """`precision` is None for 16-bit inputs."""
    row_bytes = sum(widths) * {None: 2, "bf16x3": 4, "tf32x3": 8}[precision]
    columns = {
        "forward": widths[1],
        "remainder": 2 * widths[1],
        "query": widths[0],
        "key_value": sum(widths),
        "bias": 64,
    }[kernel]

    def fits(tiles: TileConfig) -> bool:
        copies = tiles.stages + (precision is not None)
        rows = tiles.own * (copies if kernel == "bias" else 1) + tiles.visited * copies
        bias_bytes = 4 * tiles.own * tiles.visited * tiles.stages
        registers = tiles.own * (columns + 2 * tiles.visited) // (32 * tiles.warps)
        return row_bytes * rows + bias_bytes <= target.shared_memory and registers <= 160

    # Float32 tiles pass through registers, to be split. More CTAs at once then hide loads better than more stages.
    candidates = (tiles if precision is None else tiles._replace(stages=1) for tiles in _LARGEST_FIRST)
    return next(filter(fits, candidates), _SMALLEST)


def settings(
    kernel: Kernel, target: Target, options: Options, inputs: Inputs
) -> tuple[tuple[int, int], dict[str, Any]]:
    """The tile, as queries by keys, and the arguments of `launch` that follow from it."""
    precision, (_, key, value) = (
        pointers.precision(options, inputs),
        pointers.qkv(options, inputs, inputs.batch),
    )
    config = choose(kernel, target, (key.width.value, value.width.value), precision)
    queries, keys = (config.visited, config.own) if kernel == "key_value" else (config.own, config.visited)
    constants = {"BLOCK_M": queries, "BLOCK_N": keys, "PRECISION": precision}
    return (queries, keys), {"warps": config.warps, "stages": config.stages, **constants}


@triton.jit
def query_tile(query: PointerOperand, BLOCK_M: tl.constexpr, PARTS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This CTA's batch, head, tile and part. Late tiles go first, since under a causal mask they are the longest."""
    tiles = tl.cdiv(query.length, BLOCK_M)
    batch_head, rank = divide(tl.program_id(0) // PARTS, tiles)
    batch, head = divide(batch_head, query.heads)
    return batch, head, tiles - 1 - rank, tl.program_id(0) % PARTS
