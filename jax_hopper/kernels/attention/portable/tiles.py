"""Tile shapes for each kernel, from the head sizes and the GPU's shared memory."""

from typing import Literal, NamedTuple

from jax_hopper.toolchain.target import Target

type Kernel = Literal["forward", "remainder", "query", "key_value", "bias"]


class Tiles(NamedTuple):
    own: int  # Rows of the tile that a block keeps: queries, or keys for their gradient.
    visited: int  # At most 64, the width of a packed mask's blocks.
    warps: int
    stages: int


_LARGEST_FIRST = (
    Tiles(64, 64, 4, 3),
    Tiles(64, 64, 4, 2),
    Tiles(64, 32, 4, 2),
    Tiles(32, 32, 4, 2),
    Tiles(32, 16, 4, 2),
)
_SMALLEST = Tiles(16, 16, 4, 1)


def choose(kernel: Kernel, target: Target, widths: tuple[int, int], precision: str | None) -> Tiles:
    """`precision` is None for 16-bit inputs."""
    row_bytes = sum(widths) * {None: 2, "bf16x3": 4, "tf32x3": 8}[precision]
    columns = {
        "forward": widths[1],
        "remainder": 2 * widths[1],
        "query": widths[0],
        "key_value": sum(widths),
        "bias": 64,
    }[kernel]

    def fits(tiles: Tiles) -> bool:
        copies = tiles.stages + (precision is not None)
        rows = tiles.own * (copies if kernel == "bias" else 1) + tiles.visited * copies
        bias_bytes = 4 * tiles.own * tiles.visited * tiles.stages
        registers = tiles.own * (columns + 2 * tiles.visited) // (32 * tiles.warps)
        return row_bytes * rows + bias_bytes <= target.shared_memory and registers <= 160

    # Float32 tiles pass through registers, to be split. More blocks at once then hide loads better than more stages.
    candidates = (tiles if precision is None else tiles._replace(stages=1) for tiles in _LARGEST_FIRST)
    return next(filter(fits, candidates), _SMALLEST)
