"""The back ends for short sequences, and how their kernels are launched."""

import math
from dataclasses import dataclass, replace
from typing import Any, cast

import jax
from triton import cdiv, next_power_of_2

from jax_hopper.kernels.attention import dense_mask, forward_params, pointers, preprocess, results, splits
from jax_hopper.kernels.attention.gradients import launches
from jax_hopper.kernels.attention.lookups import per_position
from jax_hopper.kernels.attention.short import kernels
from jax_hopper.kernels.attention.summaries import summarise
from jax_hopper.kernels.attention.tiling import TileConfig
from jax_hopper.kernels.backend import Backend
from jax_hopper.spec.attention.params import BackwardSpec, ForwardSpec, Spec, is_short
from jax_hopper.toolchain import launch
from jax_hopper.toolchain.architectures import Feature
from jax_hopper.toolchain.target import Target

_MOST_ROWS, _MOST_TILE_BYTES = 64, 2**14
# A second warpgroup would repeat much of the work of the first.
_MOST_WARPS = 4
# A split writes dK and dV in float32, which takes longer than a step.
_FEWEST_STEPS_IN_A_SPLIT = 4


@dataclass(frozen=True)
class ShortConfig(TileConfig):
    width: int = 64  # Wider heads come in parts.
    splits: int = 1  # Of the sums for dK and dV.


def _applies(spec: Spec, target: Target) -> bool:
    """A page table or a ring has other keys than these. No GPU but Hopper was timed."""
    has_all_keys = spec.options.page_size is None and not spec.options.is_part
    # In two parts of a head, a large tile's scores are computed twice, and the Hopper kernels are faster.
    size = max(x.shape[-1] for x in spec.inputs[1:3])
    is_large = max(_tile(spec)) >= _MOST_ROWS and score_depth(spec) < size <= 256
    suits_hopper = is_large and spec.inputs.query.dtype.itemsize == 2 and size % 8 == 0
    return is_short(spec.inputs) and has_all_keys and not suits_hopper and target.has(Feature.WGMMA)


def _tile(spec: Spec) -> tuple[int, ...]:
    rows, columns = (max(16, int(next_power_of_2(x.shape[-3]))) for x in spec.inputs[:2])
    return min(rows, _MOST_ROWS), columns


def _column_bytes(spec: Spec) -> int:
    """Of the largest tile."""
    return max(_tile(spec)) * spec.inputs.query.dtype.itemsize


def score_depth(spec: Spec) -> int:
    whole = max(pointers.width(x, spec.inputs.query) for x in spec.inputs[1:3])
    return min(whole, _MOST_TILE_BYTES // _column_bytes(spec))


def _tiles(spec: Spec, bytes_for_a_warp: int) -> ShortConfig:
    (rows, columns), width = _tile(spec), score_depth(spec)
    warps = min(max(rows // 16, width * _column_bytes(spec) // bytes_for_a_warp), _MOST_WARPS)
    return ShortConfig(rows, columns, 1, warps, width)


def _forward_config(spec: ForwardSpec, _: Target) -> ShortConfig:
    return _tiles(spec, 4096)


def _forward(spec: ForwardSpec, target: Target, config: ShortConfig) -> dict[str, jax.Array]:
    params = pointers.in_parts(forward_params.of(spec, target, None), config.width)
    return forward_params.run(kernels.attention_short_forward, spec, target, params, config, ctas_each=1)


def _backward_config(spec: BackwardSpec, target: Target) -> ShortConfig:
    config = _tiles(spec, 2048)
    ctas, steps = math.prod(spec.batch) * spec.wanted["key"].shape[-2], _steps(spec, config.block_m)
    if config.width < max(x.shape[-1] for x in spec.inputs[1:3]):
        return replace(config, splits=steps)
    each = max(cdiv(steps, cdiv(splits.enough_tiles(target) * 4 // config.warps, ctas)), _FEWEST_STEPS_IN_A_SPLIT)
    # Float32 tiles pass through registers, to be split, and gain nothing from stages.
    stages = 2 if steps > 1 and spec.inputs.query.dtype.itemsize == 2 else 1
    return replace(config, stages=stages, splits=cdiv(steps, each))


def _steps(spec: BackwardSpec, rows: int) -> int:
    return spec.group_size * cdiv(spec.inputs.query.shape[-3], rows)


def _backward(spec: BackwardSpec, target: Target, config: ShortConfig) -> dict[str, jax.Array]:
    summary = summarise(target, spec.options, spec.inputs)
    checked = spec._replace(inputs=dense_mask.with_mask_checked(summary.packed, spec.inputs))
    # Only the gradients of options need the statistics. Without those, XLA drops the preprocess kernel.
    statistics = preprocess.preprocess(spec, target).statistics
    gradients = launches.Gradients(checked, target, launches.choose(spec, target), summary, statistics).in_parts(
        config.width
    )
    params = gradients.params._replace(statistics=cast(Any, None))
    key_heads, parts = spec.wanted["key"].shape[-2], max(pointers.parts(params.key), pointers.parts(params.value))
    residual_grad = jax.tree.map(lambda x: x.mT, spec.cotangents.residual_grad)
    steps_each = cdiv(_steps(spec, config.block_m), config.splits)
    written = launch.launch(
        kernels.attention_short_backward,
        target,
        ctas=math.prod(spec.batch) * key_heads * config.splits,
        params=params,
        residual_grad=per_position(residual_grad, params.query.length, spec.batch),
        sizes=(key_heads, spec.group_size, config.splits, steps_each),
        outputs={"query_grad": spec.wanted["query"], **splits.key_grad_types(spec, config.splits)},
        **config.launch_arguments(),
        PARTS=parts,
        HAS_ONE_STEP=steps_each == 1,
    )
    computed = {"query": written["query_grad"]} | splits.summed(written, config.splits) | gradients.of_options()
    return results.gradients(spec, statistics, computed)


FORWARD = Backend("short", Feature.MMA, pointers.why_not, _forward_config, _forward, applies=_applies)
BACKWARD = Backend("short", Feature.MMA, pointers.why_not, _backward_config, _backward, applies=_applies)
