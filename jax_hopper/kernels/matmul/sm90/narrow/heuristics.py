"""The shape of a tile, and into how many splits K is cut, from an estimate of the time that each choice takes."""

import math
from dataclasses import dataclass, replace

import jax
from triton import cdiv, next_power_of_2

from jax_hopper.kernels.matmul.sm90.descriptors import BOX_ROW_BYTES, BOX_ROWS
from jax_hopper.kernels.matmul.sm90.narrow.consumer import STAGED_ROWS
from jax_hopper.spec.matmul.params import MatmulSpec
from jax_hopper.toolchain.target import Target

_BOOKKEEPING_BYTES = 3072
_FEWEST_ROWS, _MOST_ROWS = 8, 256
# Four consumers have the registers for the sums of so many rows.
_MOST_ROWS_FOR_FOUR = 64
_MOST_STAGES, _MOST_SPLITS = 12, 16

# Rough figures for an H100 or an H200, in clock cycles.
_WEIGHTS_PER_CYCLE = {2: 32, 4: 40}
_PRODUCTS_PER_CYCLE = 2048
_MEMORY_BYTES_PER_CYCLE = 2400
_TILE_OVERHEAD = 1500
_SUMMING_OVERHEAD = 3000
_SUMMED_BYTES_PER_CYCLE = 1000


@dataclass(frozen=True)
class NarrowConfig:
    consumers: int  # Warpgroups, each with 64 columns.
    block_m: int
    block_k: int
    split_k: int = 1  # Splits that XLA adds up.
    reads_once: bool = False  # Whether no other tile needs a tile's weights.
    stages: int = 0

    @property
    def block_n(self) -> int:
        return self.consumers * BOX_ROWS.value


def choose(spec: MatmulSpec, target: Target) -> NarrowConfig:
    rows, groups, bits = spec.shape[-2], spec.inputs.rhs.shape[-3], jax.dtypes.itemsize_bits(spec.inputs.rhs.dtype)
    # Groups differ, so a tile has room for twice their mean.
    block_m = min(max(next_power_of_2(min(cdiv(2 * rows, groups), rows)), _FEWEST_ROWS), _MOST_ROWS)
    is_short = block_m <= _MOST_ROWS_FOR_FOUR
    block_k = (
        64 if block_m == _MOST_ROWS else 8 * BOX_ROW_BYTES.value // bits if is_short and spec.rhs_transposed else 128
    )
    most_splits = min(cdiv(spec.k, block_k), _MOST_SPLITS) if spec.can_split_k else 1
    candidates = (
        NarrowConfig(consumers, block_m, block_k, splits)
        for consumers in ((4, 2) if is_short else (2,))
        for splits in range(1, most_splits + 1)
    )
    best = min(candidates, key=lambda config: _cycles(spec, target, config, bits))
    staged = 4 * min(block_m, STAGED_ROWS.value) * best.block_n
    stage = (best.block_n * bits // 8 + 2 * block_m) * block_k
    stages = min((target.shared_memory - _BOOKKEEPING_BYTES - staged) // stage, _MOST_STAGES)
    return replace(best, reads_once=rows <= block_m and math.prod(spec.batch) == 1, stages=stages)


def _cycles(spec: MatmulSpec, target: Target, config: NarrowConfig, bits: int) -> float:
    (rows, columns), groups = spec.shape[-2:], spec.inputs.rhs.shape[-3]
    row_tiles = math.prod(spec.batch) * min(cdiv(rows, config.block_m) + groups // 2, rows)
    waves = cdiv(config.split_k * row_tiles * cdiv(columns, config.block_n), target.multiprocessors)
    weights = cdiv(spec.k, config.split_k * config.block_k) * config.block_k * config.block_n
    tile = weights * max(1 / _WEIGHTS_PER_CYCLE[config.consumers], config.block_m / _PRODUCTS_PER_CYCLE)
    cycles = max(waves * tile, spec.k * columns * bits / 8 / _MEMORY_BYTES_PER_CYCLE) + waves * _TILE_OVERHEAD
    if config.split_k > 1:
        cycles += _SUMMING_OVERHEAD + 4 * config.split_k * math.prod(spec.shape) / _SUMMED_BYTES_PER_CYCLE
    return cycles
