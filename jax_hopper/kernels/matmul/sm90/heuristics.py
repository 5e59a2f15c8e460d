"""The shape of a tile, and the splits of K, from an estimate of the time that each choice takes."""

import math
from dataclasses import dataclass, replace

from triton import cdiv

from jax_hopper.kernels.matmul.sm90.descriptors import BOX_ROW_BYTES, BOX_ROWS, STAGED_BOXES
from jax_hopper.spec.matmul.params import MatmulSpec
from jax_hopper.toolchain.target import Target

_BOX_BYTES = BOX_ROWS.value * BOX_ROW_BYTES.value
_BOOKKEEPING_BYTES = 3072

# Rough figures for an H100, in clock cycles.
_LOADED_BYTES_PER_CYCLE = 47
_TILE_OVERHEAD = 1500
_SUMMING_OVERHEAD = 4000
_SUMMED_BYTES_PER_CYCLE = 1000


@dataclass(frozen=True)
class Sm90Config:
    consumers: int  # Warpgroups, each with 64 rows.
    block_n: int  # Of sums. A gated product makes half as many results.
    cluster: int  # CTAs, one above the other, that multicast their `rhs` to each other.
    split_k: int
    stages: int = 0

    @property
    def block_m(self) -> int:
        """Of a whole cluster."""
        return self.cluster * self.consumers * BOX_ROWS.value


def choose(spec: MatmulSpec, target: Target) -> Sm90Config:
    (results, rows, columns), inputs = spec.shape[-3:], spec.inputs
    matrices, is_gated = math.prod(spec.batch) * results, inputs.up is not None
    steps = cdiv(spec.k * inputs.lhs.dtype.itemsize, BOX_ROW_BYTES.value * results)
    partial_tiles = inputs.rhs.shape[-3] // 2

    def cycles(config: Sm90Config) -> float:
        splits, column_tiles = config.split_k, cdiv(columns, config.block_n >> is_gated)
        count = splits * matrices * (cdiv(rows, config.block_m) + partial_tiles) * column_tiles
        waves = cdiv(count, target.multiprocessors // config.cluster)
        loaded = (config.consumers + config.block_n // BOX_ROWS.value / config.cluster) * _BOX_BYTES
        step = max(2 * config.consumers * config.block_n, loaded / _LOADED_BYTES_PER_CYCLE)
        summing = _SUMMING_OVERHEAD + 4 * splits * matrices * rows * columns / _SUMMED_BYTES_PER_CYCLE
        return waves * (cdiv(steps, splits) * step + _TILE_OVERHEAD) + (summing if splits > 1 else 0)

    shapes = [(2, 256, 1), *([(1, 256, 1)] if is_gated else [(2, 128, 1), (1, 128, 1)])]
    if spec.ragged is None:
        shapes.append((2, 256, 2))
    most_splits = min(steps, target.multiprocessors) if spec.can_split_k else 1
    best = min((Sm90Config(*shape, splits) for shape in shapes for splits in range(1, most_splits + 1)), key=cycles)
    boxes = (target.shared_memory - _BOOKKEEPING_BYTES) // _BOX_BYTES - best.consumers * STAGED_BOXES.value
    return replace(best, stages=boxes // (best.consumers + best.block_n // BOX_ROWS.value))
