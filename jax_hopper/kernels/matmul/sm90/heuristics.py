"""The shape of a tile, and how K is shared among CTAs, from an estimate of the time that each choice takes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from triton import cdiv, next_power_of_2

from jax_hopper.kernels.matmul.sm90 import block_scales
from jax_hopper.kernels.matmul.sm90.descriptors import BOX_ROW_BYTES, BOX_ROWS, STAGED_BOXES
from jax_hopper.spec.matmul.params import FLOAT8_TYPES, MatmulSpec
from jax_hopper.toolchain.target import Target

_BOX_BYTES = BOX_ROWS.value * BOX_ROW_BYTES.value
_BOOKKEEPING_BYTES = 960
_SWIZZLED_ROWS = 8
_WARP_ROWS = 16
_LARGEST_CLUSTER = 8
_FEWEST_STAGES = 4
# Clusters of three or more must fit whole in a GPC, and so can count on only this share of the SMs.
_SMS_FOR_LARGE_CLUSTERS = 0.75

# Rough figures for an H100 or an H200, in clock cycles.
_LOADED_BYTES_PER_CYCLE = 47
_MEMORY_BYTES_PER_CYCLE = 2200
_SHORTEST_STEP = 245
_ZERO_FILLED_ROW = 6.5
_TILE_OVERHEAD = 1500
_SUMMING_OVERHEAD = 4000
_SUMMED_BYTES_PER_CYCLE = 1000
_CLUSTER_PART_OVERHEAD = 300
_CLUSTER_BYTES_PER_CYCLE = 14
_HANDOVER = 9000
# Idle SMs leave their power to the others, so filling them gains only this share of their time.
_GAIN_FROM_IDLE_SMS = 0.6
# Stream-K's waves cut across the swizzle groups that share L2.
_STREAM_K_MARGIN = 1.02


@dataclass(frozen=True)
class Sm90Config:
    consumers: int  # Warpgroups, each with 64 rows.
    block_n: int  # Of sums. A gated product makes half as many results.
    cluster: int = 1  # CTAs, one above the other, that multicast their `rhs` to each other.
    # At most one of these three is used.
    split_k: int = 1  # Splits that XLA adds up.
    cluster_k: int = 1  # Splits that a cluster adds up.
    stream_k: bool = False
    lhs_rows: int = BOX_ROWS.value  # Loaded for a consumer. Its other rows hold anything, and are never stored.
    is_strip: bool = False  # Whether the whole result is one row of tiles, which lets the kernel start sooner.
    scale_words: tuple[int, ...] = ()  # In a stage, if float8 operands have scales for blocks.
    stages: int = 0

    @property
    def block_m(self) -> int:
        """Of a whole cluster."""
        return self.cluster * self.consumers * BOX_ROWS.value

    @property
    def ctas(self) -> int:
        """In a cluster of either kind."""
        return self.cluster * self.cluster_k

    @property
    def summed_rows(self) -> int:
        """Those of a consumer's warps that have any of `lhs_rows`."""
        return max(self.lhs_rows, _WARP_ROWS)


def choose(spec: MatmulSpec, target: Target) -> Sm90Config:
    best = min(_candidates(spec, target), key=lambda config: _cycles(spec, target, config))
    is_strip = _has_few_rows(spec) and math.prod(spec.batch) * best.split_k == 1
    return replace(best, is_strip=is_strip, stages=_stages(best, target))


def _has_few_rows(spec: MatmulSpec) -> bool:
    return spec.ragged is None and spec.shape[-2] <= BOX_ROWS.value


def _steps(spec: MatmulSpec) -> int:
    return cdiv(spec.k * spec.inputs.lhs.dtype.itemsize, BOX_ROW_BYTES.value * spec.shape[-3])


def _tiles(spec: MatmulSpec, config: Sm90Config) -> int:
    (results, rows, columns), partial_tiles = spec.shape[-3:], spec.inputs.rhs.shape[-3] // 2
    column_tiles = cdiv(columns, config.block_n >> spec.is_gated)
    return (
        config.split_k * math.prod(spec.batch) * results * (cdiv(rows, config.block_m) + partial_tiles) * column_tiles
    )


def _part_bytes(config: Sm90Config) -> int:
    return 4 * config.summed_rows * config.block_n


def _stages(config: Sm90Config, target: Target) -> int:
    parts = (config.cluster_k - 1) * _part_bytes(config)
    room = target.shared_memory - parts - config.consumers * STAGED_BOXES.value * _BOX_BYTES
    stage = (config.consumers + config.block_n // BOX_ROWS.value) * _BOX_BYTES
    return (room - _BOOKKEEPING_BYTES) // (stage + 4 * sum(config.scale_words))


def _shapes(spec: MatmulSpec) -> list[Sm90Config]:
    is_gated, is_dense = spec.is_gated, spec.ragged is None
    widths = (256,) if is_gated else (128, 64) if is_dense else (128, 256) if spec.ragged == "rows" else (128,)
    if _has_few_rows(spec):
        # TMA takes several times as long to fill a row with zeros as to load one.
        rows = BOX_ROWS.value if spec.lhs_transposed else max(next_power_of_2(spec.shape[-2]), _SWIZZLED_ROWS)
        return [Sm90Config(1, width, lhs_rows=rows) for width in sorted(widths)]
    tall = [Sm90Config(2, width) for width in ((256,) if is_gated else (256, 128))]
    return [*tall, *(Sm90Config(1, width) for width in widths), *([Sm90Config(2, 256, 2)] if is_dense else [])]


def _candidates(spec: MatmulSpec, target: Target) -> Iterator[Sm90Config]:
    most_splits = min(_steps(spec), target.multiprocessors)
    for bare in _shapes(spec):
        shape = replace(bare, scale_words=block_scales.words(spec, bare.consumers * BOX_ROWS.value, bare.block_n))
        yield shape
        if spec.can_split_k:
            yield from (replace(shape, split_k=splits) for splits in range(2, most_splits + 1))
        tiles, is_largest = _tiles(spec, shape), (shape.consumers, shape.block_n) == (2, 256)
        if spec.ragged is None and is_largest and tiles * shape.cluster > target.multiprocessors:
            yield replace(shape, stream_k=True)
        for ctas in range(2, min(most_splits, _LARGEST_CLUSTER) + 1 if _has_few_rows(spec) else 0):
            split = replace(shape, cluster_k=ctas)
            room = target.multiprocessors * (_SMS_FOR_LARGE_CLUSTERS if ctas > 2 else 1)
            if tiles * ctas <= room and _stages(split, target) >= _FEWEST_STAGES:
                yield split


def _step_cycles(spec: MatmulSpec, config: Sm90Config) -> float:
    loaded_rows = config.consumers * config.lhs_rows + config.block_n / config.cluster
    loading = loaded_rows * BOX_ROW_BYTES.value / _LOADED_BYTES_PER_CYCLE
    if _has_few_rows(spec):
        loading += (config.lhs_rows - spec.shape[-2]) * _ZERO_FILLED_ROW
    # A float8 step awaits each of its two products.
    shortest = _SHORTEST_STEP * (2 if spec.inputs.lhs.dtype in FLOAT8_TYPES else 1)
    return max(2 * config.consumers * config.block_n, loading, shortest)


def _cycles(spec: MatmulSpec, target: Target, config: Sm90Config) -> float:
    filled = _tiles(spec, config) / (target.multiprocessors // config.ctas)
    waves = math.ceil(filled)
    tile = cdiv(_steps(spec), config.split_k * config.cluster_k) * _step_cycles(spec, config)
    cycles = waves * tile
    if _has_few_rows(spec):
        weights = sum(x.size for x in spec.inputs[1:3] if x is not None) * spec.inputs.lhs.dtype.itemsize
        cycles = max(cycles, weights / _MEMORY_BYTES_PER_CYCLE)
    cycles += waves * _TILE_OVERHEAD
    cycles += (config.cluster_k - 1) * (_CLUSTER_PART_OVERHEAD + _part_bytes(config) / _CLUSTER_BYTES_PER_CYCLE)
    if config.split_k > 1:
        cycles += _SUMMING_OVERHEAD + 4 * config.split_k * math.prod(spec.shape) / _SUMMED_BYTES_PER_CYCLE
    if config.stream_k:
        cycles = (cycles - _GAIN_FROM_IDLE_SMS * (waves - filled) * tile + _HANDOVER) * _STREAM_K_MARGIN
    return cycles
