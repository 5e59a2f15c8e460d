"""The kernels' tile shapes and stages, as pure functions of the call. Tuned offline on an H100."""

from dataclasses import dataclass, replace

from triton import next_power_of_2

# Bytes for tiles: what a CTA may have, less room for barriers, metadata and the arguments of worker warps.
_SHARED_MEMORY = 224 * 1024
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
    most_output_width: int = 128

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
        is_full = self.shared_memory + needed > _SHARED_MEMORY + _ROOM_BESIDE_CONSTANTS
        return replace(self, most_output_width=self.output_width // 2) if is_full else self


@dataclass(frozen=True)
class BackwardConfig:
    """One pass."""

    key_size: int
    value_size: int
    key_width: int
    value_width: int
    computes_dq: bool
    computes_dk: bool = True
    computes_dv: bool = True
    splits_keys: bool = True  # Between the two warpgroups. If not, they split queries and columns.
    early_dp: bool = False  # There are registers to compute the scores and the weights' gradient at once.
    ping_pong: bool = False  # At the exponentials. Left alone, narrow heads' consumers fall into step.
    kv_stages: int = 1
    q_stages: int = 1
    ds_stages: int = 1
    block_m: int = 64
    fuses_dq: bool = False  # Spare warps zero and convert the dQ accumulator.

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

    def gains_by_fusing_dq(self, span: int, waves: float) -> bool:
        """`span` is the number of keys that a typical query sees. With few, the additions leave L2 no time.

        With narrow heads, which have room for a second stage of dS, fusing puts the consumers in step.
        """
        return self.computes_dq and (self.ping_pong or self.ds_stages == 1) and span >= 768 and waves > 2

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
        return (width,) if width <= 128 else (128, _width(size - 128))

    @property
    def shared_memory(self) -> int:
        rows = self.kv_stages * self.block_n + self.q_stages * self.block_m
        statistics = 3 * 4 * self.q_stages * self.block_m
        return 2 * (rows * (self.key_width + self.value_width) + self.ds_stages * 128 * self.block_m) + statistics


def _width(size: int) -> int:
    return max(32, int(next_power_of_2(size)))


def forward(sizes: tuple[int, int], span: int, is_plain: bool, loads_per_score: bool) -> ForwardConfig:
    """`span` is the lesser of the number of queries and the number of keys that a typical one sees."""
    widths = _width(sizes[0]), _width(sizes[1])
    keys = 64 if max(widths) > 128 or loads_per_score else 128
    # A third consumer hides more of the exponentials, but has few registers and wider partial blocks. A fourth loses.
    consumers = 3 if max(widths) <= 64 and is_plain and span > 1024 else 2
    # Three stages would take a division in every step.
    candidates = (ForwardConfig(consumers, keys, *widths, *stages) for stages in ((2, 4), (2, 2), (1, 2)))
    return next(config for config in candidates if config.shared_memory <= _SHARED_MEMORY)


def backward(sizes: tuple[int, int], has_rich_scores: bool, computes_dq: bool) -> tuple[BackwardConfig, ...]:
    """The passes. Scores are rich if they have a softcap, a bias or dropout, each of which takes registers."""
    widths = _width(sizes[0]), _width(sizes[1])
    held = sum(widths)
    whole = BackwardConfig(*sizes, *widths, computes_dq)
    if held <= 128:
        passes = [replace(whole, early_dp=True, ping_pong=not has_rich_scores)]
    elif held > 384 or has_rich_scores:
        key_width, value_width = (max(width, 128) for width in widths)
        passes = [replace(whole, splits_keys=False, early_dp=True, key_width=key_width, value_width=value_width)]
    elif held <= 256:
        passes = [whole]
    else:
        # Tiles of 64 keys are bound by their additions to the query gradient. Scoring twice, at 128 keys, costs less.
        passes = [
            replace(whole, computes_dv=False, early_dp=sizes[0] <= 192),
            replace(whole, computes_dq=False, computes_dk=False),
        ]
    return tuple(map(_with_most_stages, passes))


def _with_most_stages(config: BackwardConfig) -> BackwardConfig:
    candidates = (
        replace(config, kv_stages=keys, q_stages=queries, ds_stages=grads)
        for keys, queries, grads in ((2, 4, 2), (2, 3, 2), (2, 2, 1), (1, 2, 1))
    )
    return next(candidate for candidate in candidates if candidate.shared_memory <= _SHARED_MEMORY)
