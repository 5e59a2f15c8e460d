"""Tile shapes and stages, as pure functions of the problem. Tuned offline on an H100."""

from dataclasses import dataclass, replace

from triton import next_power_of_2

# Bytes for tiles: what a block may have, less room for barriers, notes and the arguments of worker warps.
_SHARED_MEMORY = 224 * 1024
# What the constants for a remainder leave of that room for stages and for the arguments that vary.
_ROOM_BESIDE_CONSTANTS = 736
_STAGE_BYTES = 48  # Two barriers and a note.
# Bytes that backward tiles may share. If they keep in step, L2 need hold only a part at a time.
IN_STEP_BUDGET = 32 << 20


@dataclass(frozen=True)
class Forward:
    groups: int  # Warpgroups that attend, each for 64 queries.
    keys: int
    key_width: int
    value_width: int
    query_stages: int
    key_stages: int
    most_output_width: int = 128

    @property
    def queries(self) -> int:
        return 64 * self.groups

    @property
    def output_width(self) -> int:
        """Of the buffer through which the output is stored, in parts if need be."""
        return min(self.value_width, self.most_output_width)

    @property
    def shared_memory(self) -> int:
        per_query = self.query_stages * self.key_width + self.output_width
        return 2 * (self.queries * per_query + self.key_stages * self.keys * (self.key_width + self.value_width))

    def with_room_for_remainder(self, argument_bytes: int) -> "Forward":
        needed = argument_bytes + _STAGE_BYTES * (self.groups * self.query_stages + 2 * self.key_stages)
        is_full = self.shared_memory + needed > _SHARED_MEMORY + _ROOM_BESIDE_CONSTANTS
        return replace(self, most_output_width=self.output_width // 2) if is_full else self


@dataclass(frozen=True)
class Backward:
    """One pass."""

    key_size: int
    value_size: int
    key_width: int
    value_width: int
    makes_query: bool
    makes_key: bool = True
    makes_value: bool = True
    splits_keys: bool = True  # Between the two warpgroups. If not, they split queries and columns.
    eager: bool = False  # There are registers to compute the scores and the weights' gradient at once.
    takes_turns: bool = False  # At the exponentials. Left alone, the two warpgroups may fall into step.
    key_stages: int = 1
    query_stages: int = 1
    grad_stages: int = 1
    queries: int = 64
    has_chores: bool = False  # Spare warps clear and round the sums of the query gradient.

    @property
    def keys(self) -> int:
        return 128 if self.splits_keys else 64

    @property
    def bytes_per_query(self) -> int:
        """Of the query, its output's gradient and its sums, which the tiles of keys share through L2."""
        return 6 * self.key_size + 2 * self.value_size

    @property
    def most_steps_together(self) -> int:
        """Longer tiles start so far apart that L2 loses a block before the next comes, so they take heads singly."""
        return IN_STEP_BUDGET // (self.queries * self.bytes_per_query)

    def gains_by_chores(self, span: int, waves: float) -> bool:
        """`span` is the number of keys that a typical query sees. With few, the additions leave L2 no time.

        With narrow heads, which have room for a second stage of gradients, chores put the warpgroups in step.
        """
        return self.makes_query and (self.takes_turns or self.grad_stages == 1) and span >= 768 and waves > 2

    @property
    def key_parts(self) -> tuple[int, ...]:
        return self._parts(self.key_size, self.key_width) if self.makes_key else ()

    @property
    def value_parts(self) -> tuple[int, ...]:
        return self._parts(self.value_size, self.value_width) if self.makes_value else ()

    def _parts(self, size: int, width: int) -> tuple[int, ...]:
        """The widths of a warpgroup's accumulators. In a block of 16 warps, the assembler takes none above 128."""
        if not self.splits_keys:
            return (width // 2,)
        return (width,) if width <= 128 else (128, _width(size - 128))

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
    # Three stages would take a division in every step.
    candidates = (Forward(groups, keys, *widths, *stages) for stages in ((2, 4), (2, 2), (1, 2)))
    return next(tiles for tiles in candidates if tiles.shared_memory <= _SHARED_MEMORY)


def backward(sizes: tuple[int, int], has_rich_scores: bool, makes_query: bool) -> tuple[Backward, ...]:
    """The passes. Scores are rich if they have a softcap, a bias or dropout, each of which takes registers."""
    widths = _width(sizes[0]), _width(sizes[1])
    held = sum(widths)
    whole = Backward(*sizes, *widths, makes_query)
    if held <= 128:
        passes = [replace(whole, eager=True, takes_turns=not has_rich_scores)]
    elif held > 384 or has_rich_scores:
        key_width, value_width = (max(width, 128) for width in widths)
        passes = [replace(whole, splits_keys=False, eager=True, key_width=key_width, value_width=value_width)]
    elif held <= 256:
        passes = [whole]
    else:
        # Tiles of 64 keys are bound by their additions to the query gradient. Scoring twice, at 128 keys, costs less.
        passes = [
            replace(whole, makes_value=False, eager=sizes[0] <= 192),
            replace(whole, makes_query=False, makes_key=False),
        ]
    return tuple(map(_with_most_stages, passes))


def _with_most_stages(tiles: Backward) -> Backward:
    candidates = (
        replace(tiles, key_stages=keys, query_stages=queries, grad_stages=grads)
        for keys, queries, grads in ((2, 4, 2), (2, 3, 2), (2, 2, 1), (1, 2, 1))
    )
    return next(candidate for candidate in candidates if candidate.shared_memory <= _SHARED_MEMORY)
