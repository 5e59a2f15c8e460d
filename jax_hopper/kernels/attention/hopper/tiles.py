"""Tile shapes and stages, as pure functions of the problem. Tuned offline on an H100."""

import dataclasses

from triton import next_power_of_2

# Bytes for tiles: what a block may have, less room for barriers, notes and the arguments of worker warps.
_SHARED_MEMORY = 224 * 1024


@dataclasses.dataclass(frozen=True)
class Forward:
    groups: int  # Warpgroups that attend, each for 64 queries.
    keys: int
    key_width: int
    value_width: int
    query_stages: int
    key_stages: int

    @property
    def queries(self) -> int:
        return 64 * self.groups

    @property
    def output_width(self) -> int:
        """Of the buffer through which the output is stored, in parts if need be."""
        return min(self.value_width, 128)

    @property
    def shared_memory(self) -> int:
        per_query = self.query_stages * self.key_width + self.output_width
        return 2 * (self.queries * per_query + self.key_stages * self.keys * (self.key_width + self.value_width))


@dataclasses.dataclass(frozen=True)
class Backward:
    splits_keys: bool  # Between the two warpgroups. If not, they split queries and columns.
    key_width: int
    value_width: int
    eager: bool  # There are registers to compute the scores and the weights' gradient at once.
    keys_in_registers: bool
    key_stages: int
    query_stages: int
    grad_stages: int
    queries: int = 64

    @property
    def keys(self) -> int:
        return 128 if self.splits_keys else 64

    @property
    def shared_memory(self) -> int:
        rows = self.key_stages * self.keys + self.query_stages * self.queries
        statistics = 3 * 4 * self.query_stages * self.queries
        return 2 * (rows * (self.key_width + self.value_width) + self.grad_stages * 128 * self.queries) + statistics


def _width(size: int) -> int:
    return max(32, int(next_power_of_2(size)))


def forward(sizes: tuple[int, int], span: int, is_plain: bool, loads_per_score: bool) -> Forward:
    """`span` is the lesser of the number of queries and the number of keys that a typical one sees."""
    widths = _width(sizes[0]), _width(sizes[1])
    keys = 64 if max(widths) > 128 or loads_per_score else 128
    # A third warpgroup hides more of the exponentials, but has few registers, and wastes more at each edge.
    groups = 3 if max(widths) <= 64 and is_plain and span > 1024 else 2
    candidates = (Forward(groups, keys, *widths, *stages) for stages in ((2, 3), (2, 2), (1, 2)))
    return next(tiles for tiles in candidates if tiles.shared_memory <= _SHARED_MEMORY)


def backward(sizes: tuple[int, int], has_rich_scores: bool) -> Backward:
    """Scores are rich if they have a softcap, a bias or dropout, each of which takes registers."""
    key_width, value_width = _width(sizes[0]), _width(sizes[1])
    held = key_width + value_width
    splits_keys = held <= (128 if has_rich_scores else 256)
    if not splits_keys:
        key_width, value_width = max(key_width, 128), max(value_width, 128)
    eager = held <= 128 or not splits_keys
    in_registers = held <= 128 and not has_rich_scores and sizes == (key_width, value_width)
    candidates = (
        Backward(splits_keys, key_width, value_width, eager, in_registers, *stages)
        for stages in ((2, 4, 2), (2, 3, 2), (2, 2, 1), (1, 2, 1))
    )
    return next(tiles for tiles in candidates if tiles.shared_memory <= _SHARED_MEMORY)
