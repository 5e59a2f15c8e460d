"""What can be tuned in the kernels: tile shapes, stages and the roles of warps."""

import math
from dataclasses import dataclass, replace
from typing import Any

from triton import next_power_of_2

BOX_COLUMNS = 64  # The 128 bytes of a swizzled row of 16-bit numbers.
MOST_SHARED_MEMORY = 227 * 1024  # Bytes that a CTA may have.
# Of that, for the forward kernel's tiles. The rest is for barriers, metadata and the arguments of worker warps.
SHARED_MEMORY = 224 * 1024
# What the forward kernel's fixed needs leave of that room, and what the constants for a remainder take of it.
_SPARE_BYTES, _CONSTANTS_BYTES = 2784, 2048
_STAGE_BYTES = 48  # Two barriers and the metadata.
# Bytes that backward tiles may share. If they keep in step, L2 need hold only a part at a time.
LOCKSTEP_BUDGET = 32 << 20


@dataclass(frozen=True)
class ForwardConfig:
    consumers: int  # Warpgroups, each for 64 queries.
    block_n: int
    key_width: int
    value_width: int
    q_stages: int
    kv_stages: int
    most_output_width: int = 128  # Columns that the epilogue stores at a time.
    reads_once: bool = False  # Each key and value, which L2 then evicts first.
    packs_gqa: bool = False
    splits: int = 1  # Of each tile's blocks of keys.
    narrow_stages: int = 0  # Of 8-bit keys and values, which are widened into the others.

    @property
    def block_m(self) -> int:
        return 64 * self.consumers

    def box_columns(self, width: int) -> int:
        """Of a tile of that width. Pages of 8 bits have the boxes of the tiles that they are widened into."""
        return BOX_COLUMNS

    def is_combined(self, has_sinks_by_head: bool) -> bool:
        """Whether the combine kernel follows. A tile has only one sink."""
        return self.splits > 1 or (self.packs_gqa and has_sinks_by_head)

    @property
    def output_width(self) -> int:
        """Of the buffer through which the output is stored, in parts if need be."""
        return min(self.value_width, self.most_output_width)

    @property
    def shared_memory(self) -> int:
        per_query = self.q_stages * self.key_width + self.output_width
        per_key = (2 * self.kv_stages + self.narrow_stages) * (self.key_width + self.value_width)
        return 2 * self.block_m * per_query + self.block_n * per_key

    @property
    def by_key_stages(self) -> int:
        """Vectors are loaded with a narrow stage, and held while it is in registers and until its wide one is free."""
        return int(next_power_of_2(self.kv_stages + self.narrow_stages + (self.narrow_stages > 0)))

    def with_room(self, argument_bytes: int, by_query: int, by_key: int, with_remainder: bool) -> "ForwardConfig":
        """For vectors too, of so many words in a stage."""

        def fits(config: ForwardConfig) -> bool:
            stages = config.consumers * config.q_stages + 2 * (config.kv_stages + config.narrow_stages)
            needed = argument_bytes + _STAGE_BYTES * stages + _CONSTANTS_BYTES * with_remainder
            needed += 4 * (by_query * config.q_stages + by_key * config.by_key_stages)
            return config.shared_memory + needed <= SHARED_MEMORY + _SPARE_BYTES

        config = self
        for changes in self._savings():
            config = config if fits(config) else replace(config, **changes)
        return config

    def _savings(self) -> list[dict[str, Any]]:
        """Of shared memory, with those that cost the least time first."""
        fewer = min(self.narrow_stages, 1)
        return [{"most_output_width": self.output_width // 2}, {"q_stages": 1}, {"narrow_stages": fewer}]


@dataclass(frozen=True)
class Float8Config(ForwardConfig):
    """Only the values have narrow stages, from which they are transposed."""

    transposed_stages: int = 2

    def box_columns(self, width: int) -> int:
        return math.gcd(width, 2 * BOX_COLUMNS)

    @property
    def part_width(self) -> int:
        """Columns of the values in one product. A wide output leaves registers for 128, of two products."""
        return self.value_width if self.value_width <= 128 else 64

    @property
    def shared_memory(self) -> int:
        per_query = self.q_stages * self.key_width + 2 * self.output_width
        values = self.narrow_stages * self.value_width + self.transposed_stages * (self.value_width + 8)
        return self.block_m * per_query + self.block_n * (self.kv_stages * self.key_width + values)

    @property
    def by_key_stages(self) -> int:
        """Vectors come with the values of the step before theirs."""
        return int(next_power_of_2(self.narrow_stages + self.transposed_stages + 1))

    def _savings(self) -> list[dict[str, Any]]:
        return [*super()._savings(), {"transposed_stages": 1}]


@dataclass(frozen=True)
class BackwardConfig:
    key_size: int
    value_size: int
    splits_keys: bool = True  # Between the two consumers. If not, one holds dV and the other dK.
    early_dp: bool = False  # There are registers to compute the scores and dP at once.
    early_offsets: bool = False  # Likewise to load them meanwhile, since loads queue behind other warps' `wgmma`.
    ping_pong: bool = False  # At the exponentials. Left alone, narrow heads' consumers fall into step.
    # They stay in registers for a whole tile, which spares shared memory, the busiest unit, a read in every step.
    holds_keys: bool = False
    holds_values: bool = False
    kv_stages: int = 1
    q_stages: int = 1
    ds_stages: int = 1
    block_m: int = 64
    ctas: int = 1  # In a cluster. A pair takes twice the keys and trades dS, which halves the additions to dQ.
    orders_dq: bool = False  # Tiles add to the dQ accumulator in the order of their keys.
    head_splits: int = 1  # Of each GQA group, among tiles whose dK and dV XLA adds up.

    @property
    def block_n(self) -> int:
        return 128 if self.splits_keys else 64

    @property
    def tile(self) -> tuple[int, int]:
        """A cluster's queries and keys in one step."""
        return self.block_m, self.ctas * self.block_n

    @property
    def key_width(self) -> int:
        return key_tile_width(self.key_size)

    @property
    def partner_width(self) -> int:
        """Of the partner's keys: the boxes that hold this CTA's half of dQ's columns."""
        return tile_width(self.key_size) // 2

    @property
    def value_width(self) -> int:
        return tile_width(self.value_size)

    @property
    def bytes_per_query(self) -> int:
        """Of Q, dO and the dQ accumulator, which the tiles of keys share through L2."""
        return 6 * self.key_size + 2 * self.value_size

    @property
    def most_steps_together(self) -> int:
        """Longer tiles start so far apart that L2 loses a block before the next comes, so they take heads singly."""
        return self.ctas * LOCKSTEP_BUDGET // (self.block_m * self.bytes_per_query)

    def shared_memory(self, words: int) -> int:
        """With so many words of vectors in a stage."""
        rows = self.kv_stages * self.block_n + self.q_stages * self.block_m
        partner_keys = (self.ctas - 1) * self.kv_stages * self.block_n * self.partner_width
        ds = self.ctas * self.ds_stages * self.block_n * self.block_m
        return 2 * (rows * (self.key_width + self.value_width) + partner_keys + ds) + 4 * self.q_stages * words


@dataclass(frozen=True)
class TangentConfig:
    key_size: int
    value_size: int
    consumers: int  # Warpgroups, each for 64 queries.
    block_n: int
    kv_stages: int
    holds_queries: bool = False  # And their tangents, in registers, which spares shared memory a read in every step.

    @property
    def block_m(self) -> int:
        return 64 * self.consumers

    @property
    def key_width(self) -> int:
        return key_tile_width(self.key_size)

    @property
    def value_width(self) -> int:
        return tile_width(self.value_size)

    @property
    def shared_memory(self) -> int:
        """If every operand has a tangent."""
        return 4 * (self.block_m * self.key_width + self.kv_stages * self.block_n * (self.key_width + self.value_width))


@dataclass(frozen=True)
class DiagonalsConfig:
    key_size: int  # And that of the values.
    block_n: int
    kv_stages: int
    consumers = 2
    block_m = 128
    quad_words = 88  # Of the buffer through which a warp's quads trade their sums.

    @property
    def key_width(self) -> int:
        return tile_width(self.key_size)

    value_width = key_width

    def shared_memory(self, by_query: int, by_key: int) -> int:
        """With vectors of so many words in a stage."""
        tiles = 4 * self.key_width * (self.block_m + self.kv_stages * self.block_n)
        return tiles + 4 * (by_query + self.kv_stages * by_key + 32 * self.consumers * self.quad_words)


@dataclass(frozen=True)
class LatentConfig:
    key_size: int
    value_size: int
    value_width: int  # A key has at most 64 more columns.
    stages: int = 3  # Of blocks of 64 keys. The last may lack a part.
    most_held: int = 6  # Boxes of 64 columns of the queries that stay in registers.

    @property
    def boxes(self) -> int:
        return -(-self.key_size // 64)

    @property
    def held(self) -> int:
        return min(self.boxes, self.most_held)

    @property
    def part_width(self) -> int:
        """In a CTA of 16 warps, the assembler takes no accumulator wider than 128."""
        return min(self.value_width // 2, 128)

    @property
    def parts(self) -> int:
        return self.value_width // self.part_width

    @property
    def part_stages(self) -> int:
        columns = SHARED_MEMORY // 128 - 64 * (self.stages + self.boxes - self.held)
        return min(self.stages * self.parts, columns // self.part_width)


def tile_width(size: int) -> int:
    return max(32, int(next_power_of_2(size)))


def key_tile_width(size: int) -> int:
    """Every product takes queries and keys in slices, so theirs may be a `SplitTile`."""
    return 192 if 128 < size <= 192 else tile_width(size)
