"""The decode kernels' tile shapes and stages, as pure functions of the call. Tuned offline on an H100."""

import math
from dataclasses import dataclass

from triton import next_power_of_2

from jax_hopper.kernels.attention import mods, padding, pointers
from jax_hopper.spec.attention.params import ForwardSpec, lengths
from jax_hopper.toolchain.target import Target

# From this many bytes on, the start no longer matters, and memory runs faster with fewer loads in flight.
_LONG_STREAM = 2**29
# Of bias and mask in a step, which pass through shared memory too.
_MOST_SCORE_BYTES = 2**13
_AMPLE_BYTES = 200 * 1024
_WIDEST = 512


@dataclass(frozen=True)
class DecodeConfig:
    block_m: int
    block_n: int
    warps: int
    stages: int
    resident: int  # CTAs on each SM.
    # Wider heads come in parts.
    key_width: int
    value_width: int
    part_stages: int = 1  # Of the loop over a key's parts.


def choose(spec: ForwardSpec, target: Target) -> DecodeConfig:
    (options, inputs, _), (query, key, value) = spec, spec.inputs[:3]
    rows = max(16, int(next_power_of_2(query.shape[-3] * query.shape[-2] // key.shape[-2])))
    # Looking up a page, or which rows are live, takes a stage for each stage of loads.
    lookups = 2 if options.page_size or padding.may_have_gaps(options, inputs) else 1
    score_bytes = sum(min(x.dtype.itemsize, 4) for x in (inputs.bias, inputs.mask) if x is not None)
    score_bytes += mods.loaded_bytes(options.score_mod, inputs)[0] + (options.mask_mod is not None)
    size = max(key.shape[-1], value.shape[-1])
    is_heavy = pointers.is_wide(spec) or (query.dtype.itemsize == 4 and (size > 64 or rows > 32))
    has_room = target.shared_memory >= _AMPLE_BYTES and score_bytes <= 8 and pointers.precision(spec) != "tf32x3"
    if is_heavy and has_room:
        return _for_heavy_rows(spec, rows, size, lookups)
    return _for_light_rows(spec, target, rows, score_bytes, lookups)


def _for_light_rows(spec: ForwardSpec, target: Target, rows: int, score_bytes: int, lookups: int) -> DecodeConfig:
    (options, inputs, _), (query, key, value) = spec, spec.inputs[:3]
    widths = pointers.width(key, query), pointers.width(value, query)
    row_bytes = sum(widths) * query.dtype.itemsize
    rows = min(rows, 64 if row_bytes <= 512 and query.dtype.itemsize == 2 else 32)
    is_narrow, tokens = key.dtype.itemsize == 1 and rows == 16, math.prod(inputs.batch) * lengths(options, inputs)[1]
    is_long = rows == 16 and tokens * key.shape[-2] * row_bytes >= _LONG_STREAM
    is_cramped = query.dtype.itemsize == 4 or target.shared_memory < 160 * 1024
    step_bytes = 2**14 if (is_long and not is_narrow) or is_cramped else 2**15
    most_keys = min(step_bytes // row_bytes, _MOST_SCORE_BYTES // (rows * max(score_bytes, 1)), 128)
    keys = max(16, int(next_power_of_2(most_keys + 1)) // 2)
    # Widening float8 is bound by latency, which more and smaller CTAs hide.
    warps, resident = (2, 4) if is_narrow else (4, 2)
    return DecodeConfig(rows, keys, warps, 1 + 2 * lookups, resident, *widths)


def _for_heavy_rows(spec: ForwardSpec, rows: int, size: int, lookups: int) -> DecodeConfig:
    """Of float32 or of wide heads. Each part of the values would read all of the keys again, so they stay whole."""
    query, key, value = spec.inputs[:3]
    key_width, value_width = (min(pointers.whole_width(x.shape[-1]), _WIDEST) for x in (key, value))
    if rows >= 64 and size <= 256:
        tile = (64, 64, 4, 1, 2) if size <= 128 else (64, 32, 4, 1, 2) if rows == 64 else (128, 64, 8, 1, 1)
    else:
        # Each warp takes eight keys. More warps would repeat each other's work.
        tile = (16, 16, 2, 1 + lookups, 4) if size <= 128 and rows == 16 else (min(rows, 32), 32, 4, 1 + lookups, 2)
    # Every warp holds all of a tile's queries.
    if key.shape[-1] * query.dtype.itemsize > 2 * _WIDEST:
        return DecodeConfig(*tile, 64, value_width, part_stages=3)
    return DecodeConfig(*tile, key_width, value_width)
