"""What can be tuned in the kernels: tile shapes, stages and the roles of warps."""

from dataclasses import dataclass, replace

from triton import next_power_of_2

# Bytes for tiles: what a CTA may have, less room for barriers, metadata and the arguments of worker warps.
SHARED_MEMORY = 224 * 1024
# What the constants for a remainder leave of that room for stages and for the arguments that vary.
_ROOM_BESIDE_CONSTANTS = 736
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

    @property
    def block_m(self) -> int:
        return 64 * self.consumers

    @property
    def output_width(self) -> int:
        """Of the buffer through which the output is stored, in parts if need be."""
        return min(self.value_width, self.most_output_width)

    @property
    def shared_memory(self) -> int:
        per_query = self.q_stages * self.key_width + self.output_width
        return 2 * (self.block_m * per_query + self.kv_stages * self.block_n * (self.key_width + self.value_width))

    def with_room_for_remainder(self, argument_bytes: int) -> "ForwardConfig":
        needed = argument_bytes + _STAGE_BYTES * (self.consumers * self.q_stages + 2 * self.kv_stages)
        is_full = self.shared_memory + needed > SHARED_MEMORY + _ROOM_BESIDE_CONSTANTS
        return replace(self, most_output_width=self.output_width // 2) if is_full else self


@dataclass(frozen=True)
class BackwardConfig:
    key_size: int
    value_size: int
    key_width: int
    value_width: int
    computes_dq: bool
    computes_dk: bool = True
    computes_dv: bool = True
    splits_keys: bool = True  # Between the two consumers. If not, they split queries and columns.
    early_dp: bool = False  # There are registers to compute the scores and dP at once.
    ping_pong: bool = False  # At the exponentials. Left alone, narrow heads' consumers fall into step.
    kv_stages: int = 1
    q_stages: int = 1
    ds_stages: int = 1
    block_m: int = 64
    fuses_dq: bool = False  # Spare warps zero and convert the dQ accumulator.
    head_splits: int = 1  # Of each GQA group, among tiles whose dK and dV XLA adds up.

    @property
    def block_n(self) -> int:
        return 128 if self.splits_keys else 64

    @property
    def bytes_per_query(self) -> int:
        """Of Q, dO and the dQ accumulator, which the tiles of keys share through L2."""
        return 6 * self.key_size + 2 * self.value_size

    @property
    def most_steps_together(self) -> int:
        """Longer tiles start so far apart that L2 loses a block before the next comes, so they take heads singly."""
        return LOCKSTEP_BUDGET // (self.block_m * self.bytes_per_query)

    @property
    def passes(self) -> tuple["BackwardConfig", ...]:
        """What each launch is compiled for. If the first leaves out dV, a second computes only that."""
        first = replace(self, head_splits=1)
        second = replace(first, computes_dq=False, computes_dk=False, computes_dv=True, early_dp=False, fuses_dq=False)
        return (first,) if self.computes_dv else (first, second)

    @property
    def key_parts(self) -> tuple[int, ...]:
        return self._parts(self.key_size, self.key_width) if self.computes_dk else ()

    @property
    def value_parts(self) -> tuple[int, ...]:
        return self._parts(self.value_size, self.value_width) if self.computes_dv else ()

    def _parts(self, size: int, width: int) -> tuple[int, ...]:
        """The widths of a warpgroup's accumulators. In a CTA of 16 warps, the assembler takes none above 128."""
        if not self.splits_keys:
            return (width // 2,)
        return (width,) if width <= 128 else (128, tile_width(size - 128))

    @property
    def shared_memory(self) -> int:
        rows = self.kv_stages * self.block_n + self.q_stages * self.block_m
        statistics = 3 * 4 * self.q_stages * self.block_m
        return 2 * (rows * (self.key_width + self.value_width) + self.ds_stages * 128 * self.block_m) + statistics


def tile_width(size: int) -> int:
    return max(32, int(next_power_of_2(size)))
