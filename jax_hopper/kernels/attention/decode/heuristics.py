"""The decode kernels' tile shapes and stages, as pure functions of the call. Tuned offline on an H100."""

from typing import NamedTuple

from triton import next_power_of_2

from jax_hopper.kernels.attention.pointers import PointerOperand
from jax_hopper.toolchain.target import Target

# From this many bytes on, the start no longer matters, and memory runs faster with fewer loads in flight.
_LONG_STREAM = 2**29
# Of bias and mask in a step, which pass through shared memory too.
_MOST_SCORE_BYTES = 2**13


class DecodeConfig(NamedTuple):
    block_m: int
    block_n: int
    warps: int
    stages: int
    resident: int  # CTAs on each SM.


def choose(
    target: Target, key: PointerOperand, value: PointerOperand, query: PointerOperand, tokens: int, score_bytes: int
) -> DecodeConfig:
    """The batch has room for `tokens`, and a bias and a mask have `score_bytes` for each score."""
    row_bytes = (key.width.value + value.width.value) * query.base.dtype.itemsize
    most_rows = 64 if row_bytes <= 512 and query.base.dtype.itemsize == 2 else 32
    rows = min(max(16, int(next_power_of_2(query.length * key.group_size))), most_rows)
    # Looking up a page, or which rows are live, takes a stage for each stage of loads.
    stages = 3 if value.pages is None and value.live is None else 5
    is_narrow = key.base.dtype.itemsize == 1 and rows == 16
    is_long = rows == 16 and tokens * key.heads * row_bytes >= _LONG_STREAM
    is_cramped = query.base.dtype.itemsize == 4 or target.shared_memory < 160 * 1024
    step_bytes = 2**14 if is_narrow or is_long or is_cramped else 2**15
    most_keys = min(step_bytes // row_bytes, _MOST_SCORE_BYTES // (rows * max(score_bytes, 1)), 128)
    keys = max(16, int(next_power_of_2(most_keys + 1)) // 2)
    # Widening float8 is bound by latency, which more and smaller CTAs hide.
    return DecodeConfig(rows, keys, 2, stages, 4) if is_narrow else DecodeConfig(rows, keys, 4, stages, 2)


def for_combine(slots: int, size: int) -> tuple[int, int]:
    """The slots and the columns that a warp takes at once. `slots` is typical of a sequence."""
    at_once, most = (32, 16) if slots > 8 else (4, 128)
    return at_once, min(most, int(next_power_of_2(size)))
