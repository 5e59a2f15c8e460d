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
from jax_hopper.spec.attention.params import BackwardSpec, ForwardSpec, Spec
from jax_hopper.toolchain import launch
from jax_hopper.toolchain.architectures import Feature
from jax_hopper.toolchain.target import Target

_MOST_KEYS, _MOST_TILE_BYTES = 64, 2**14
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
    (rows, columns), size = _tile(spec), max(x.shape[-1] for x in spec.inputs[1:3])
    suits_hopper = spec.inputs.query.dtype.itemsize == 2 and max(rows, columns) == _MOST_KEYS and 128 < size <= 256
    return spec.inputs.key.shape[-3] <= _MOST_KEYS and has_all_keys and not suits_hopper and target.has(Feature.WGMMA)


def _tile(spec: Spec) -> tuple[int, ...]:
    return tuple(min(max(16, int(next_power_of_2(x.shape[-3]))), _MOST_KEYS) for x in spec.inputs[:2])


def _tiles(spec: Spec, bytes_for_a_warp: int) -> ShortConfig:
    """So many bytes are of the largest tile."""
    query, (rows, columns) = spec.inputs.query, _tile(spec)
    column_bytes = max(rows, columns) * query.dtype.itemsize
    width = min(max(pointers.width(x, query) for x in spec.inputs[1:3]), _MOST_TILE_BYTES // column_bytes)
    return ShortConfig(rows, columns, 1, max(rows // 16, width * column_bytes // bytes_for_a_warp), width)


def score_depth(spec: Spec) -> int:
    return _tiles(spec, 4096).width


def _forward_config(spec: ForwardSpec, _: Target) -> ShortConfig:
    return _tiles(spec, 4096)


def _forward(spec: ForwardSpec, target: Target, config: ShortConfig) -> dict[str, jax.Array]:
    params = pointers.narrowed(forward_params.of(spec, target, None), config.width)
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
    gradients = launches.Gradients(checked, target, launches.choose(spec, target), summary, statistics).narrowed(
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
