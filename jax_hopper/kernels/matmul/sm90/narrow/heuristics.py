"""The shape of a tile, and how K is shared among CTAs, from an estimate of the time that each choice takes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import jax
from triton import cdiv, next_power_of_2

from jax_hopper.kernels.matmul.sm90.descriptors import BOX_ROWS
from jax_hopper.kernels.matmul.sm90.entries import block_k
from jax_hopper.kernels.matmul.sm90.narrow.stores import STAGED_ROWS
from jax_hopper.spec.matmul.params import MatmulSpec
from jax_hopper.toolchain.target import Target

_BOOKKEEPING_BYTES = 3072
_FEWEST_ROWS, _MOST_ROWS = 8, 256
# Four consumers have the registers for the sums of so many rows.
_MOST_ROWS_FOR_FOUR = 64
_MOST_STAGES, _MOST_SPLITS = 8, 16
_LONGEST_PIECE = 64
# For 8-bit weights that are bound by memory. On an H100, more stages were up to 10% slower.
_STREAMING_STAGES = 3

# Rough figures for an H100 or an H200, in clock cycles.
_WEIGHTS_PER_CYCLE = {2: 22, 4: 28}
_PRODUCTS_PER_CYCLE = 2048
_MEMORY_BYTES_PER_CYCLE = 2400
_TILE_OVERHEAD = 1500
_HANDOVER = 4000
_SUMMING_OVERHEAD = 3000
_SUMMED_BYTES_PER_CYCLE = 1000


@dataclass(frozen=True)
class NarrowConfig:
    consumers: int  # Warpgroups, each with 64 columns.
    block_m: int
    block_k: int
    run: int  # Terms of K that certainly have the same scale and zero point.
    piece: int  # Terms that are widened at once.
    # At most one of these two is used.
    split_k: int = 1  # Splits that XLA adds up.
    stream_k: bool = False
    reads_once: bool = False  # Whether no other tile needs a tile's weights.
    stages: int = 0

    @property
    def block_n(self) -> int:
        return self.consumers * BOX_ROWS.value

    @property
    def scales_runs(self) -> bool:
        """Whether a run has few enough sums that scaling those is cheaper than scaling its weights."""
        return self.block_m <= min(self.run, _MOST_ROWS_FOR_FOUR)


def choose(spec: MatmulSpec, target: Target) -> NarrowConfig:
    bits = jax.dtypes.itemsize_bits(spec.inputs.rhs.dtype)
    best = min(_candidates(spec, target, bits), key=lambda config: _cycles(spec, target, config, bits))
    results = 4 * min(best.block_m, STAGED_ROWS.value) * best.block_n
    entries = 4 * len(spec.inputs.blocks()) * best.block_n * best.block_k // best.run
    stage = (best.block_n * bits // 8 + 2 * best.block_m) * best.block_k + entries
    stages = min((target.shared_memory - _BOOKKEEPING_BYTES - results) // stage, _MOST_STAGES)
    reads_once = spec.shape[-2] <= best.block_m and math.prod(spec.batch) == 1
    if reads_once and bits == 8 and best.block_m < _MOST_ROWS_FOR_FOUR and spec.ragged is None:
        stages = _STREAMING_STAGES
    return replace(best, reads_once=reads_once, stages=stages)


def _candidates(spec: MatmulSpec, target: Target, bits: int) -> Iterator[NarrowConfig]:
    rows, groups = spec.shape[-2], spec.inputs.rhs.shape[-3]
    # Groups differ, so a tile has room for twice their mean.
    block_m = min(max(next_power_of_2(min(cdiv(2 * rows, groups), rows)), _FEWEST_ROWS), _MOST_ROWS)
    # Long steps share their overhead, but a stage must stay small.
    step = 64 if block_m == _MOST_ROWS else 256 if bits == 4 and block_m < _MOST_ROWS_FOR_FOUR else 128
    run = math.gcd(step, *(block_k(spec, x, spec.rhs_transposed) or step for x in spec.inputs.blocks().values()))
    # With short runs, the producer could not stage the scales for four.
    for consumers in (4, 2) if block_m <= _MOST_ROWS_FOR_FOUR and step <= 2 * run else (2,):
        shape = NarrowConfig(consumers, block_m, step, run, min(run, step // 2, _LONGEST_PIECE))
        yield shape
        if spec.can_split_k:
            yield from (replace(shape, split_k=x) for x in range(2, min(cdiv(spec.k, step), _MOST_SPLITS) + 1))
        if spec.ragged is None and _tiles(spec, shape) > target.multiprocessors:
            yield replace(shape, stream_k=True)


def _tiles(spec: MatmulSpec, config: NarrowConfig) -> int:
    (rows, columns), groups = spec.shape[-2:], spec.inputs.rhs.shape[-3]
    row_tiles = math.prod(spec.batch) * min(cdiv(rows, config.block_m) + groups // 2, rows)
    return config.split_k * row_tiles * cdiv(columns, config.block_n)


def _cycles(spec: MatmulSpec, target: Target, config: NarrowConfig, bits: int) -> float:
    filled = _tiles(spec, config) / target.multiprocessors
    waves = math.ceil(filled)
    weight = max(1 / _WEIGHTS_PER_CYCLE[config.consumers], config.block_m / _PRODUCTS_PER_CYCLE)
    step = config.block_k * config.block_n * weight
    tile = cdiv(spec.k, config.split_k * config.block_k) * step
    streaming = spec.k * spec.shape[-1] * bits / 8 / _MEMORY_BYTES_PER_CYCLE
    cycles = max(filled * tile + _HANDOVER if config.stream_k else waves * tile, streaming) + waves * _TILE_OVERHEAD
    # Nothing overlaps the first step's loads.
    cycles += step
    if config.split_k > 1:
        cycles += _SUMMING_OVERHEAD + 4 * config.split_k * math.prod(spec.shape) / _SUMMED_BYTES_PER_CYCLE
    return cycles
