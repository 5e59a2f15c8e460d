"""The float32 back ends, and how their kernels are launched."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from triton import cdiv

from jax_hopper.kernels.attention import (
    block_mask,
    dense_mask,
    forward_params,
    padding,
    pointers,
    preprocess,
    results,
    score,
    splits,
)
from jax_hopper.kernels.attention.gradients import launches
from jax_hopper.kernels.attention.sm90 import operands
from jax_hopper.kernels.attention.sm90.config import tile_width
from jax_hopper.kernels.attention.sm90.float32 import backward, forward
from jax_hopper.kernels.attention.sm90.float32.pipelines import TILE_ROWS, Operands
from jax_hopper.kernels.attention.summaries import summarise
from jax_hopper.kernels.backend import Backend
from jax_hopper.kernels.sm90.fragments import ROWS
from jax_hopper.spec.attention import delta_error, dq_accum
from jax_hopper.spec.attention.params import BackwardSpec, ForwardSpec, Spec
from jax_hopper.toolchain.architectures import Feature
from jax_hopper.toolchain.launch import launch
from jax_hopper.toolchain.target import Target

_ROWS = TILE_ROWS.value
_ROWS_IN_A_SUM = 512  # Truncation then costs about as much as the split into terms does.

type Terms = tuple[jax.Array, jax.Array]


@dataclass(frozen=True)
class Float32Config:
    sizes: tuple[int, int]  # Of a key and of a value.
    block: int  # Rows that are visited in a step.
    stages: int
    steps_in_a_sum: int = 1

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(map(tile_width, self.sizes))


def _applies(spec: Spec, target: Target) -> bool:
    return pointers.is_split(spec) and not (pointers.is_wide(spec) or spec.options.mods) and target.has(Feature.WGMMA)


def _sizes(spec: Spec) -> tuple[int, int]:
    return spec.inputs.key.shape[-1], spec.inputs.value.shape[-1]


def _forward_config(spec: ForwardSpec, _: Target) -> Float32Config:
    return Float32Config(_sizes(spec), 64, 2 if max(_sizes(spec)) > 64 else 4)


def _backward_config(spec: BackwardSpec, _: Target) -> Float32Config:
    block = 32 if max(_sizes(spec)) > 64 else 64
    return Float32Config(_sizes(spec), block, 3, _ROWS_IN_A_SUM // block)


def _terms(array: jax.Array, live: jax.Array | None = None) -> Terms:
    """Padding becomes zeros, and TMA needs rows of a multiple of 16 bytes."""
    array = array if live is None else jnp.where(live[..., None, None], array, 0)
    return pointers.high_and_low(jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % 8)]))


def _launch(
    kernel: Any,
    target: Target,
    config: Float32Config,
    sides: tuple[tuple[Terms, ...], tuple[Terms, ...]],
    batch_heads: tuple[int, ...],
    group: int = 1,
    turns: int = 1,
    **arguments: Any,
) -> dict[str, jax.Array]:
    """`sides` are the own operands and the visited ones. `group` and `turns` are as in `Operands`."""
    batch, heads = batch_heads[:-1], batch_heads[-1]

    def described(side: tuple[Terms, ...], heads: int, rows: int) -> tuple[Any, ...]:
        tiles = ((rows, width) for width in config.widths)
        return tuple(
            tuple(operands.tma_operand(x, batch, heads, tile) for x in terms)
            for terms, tile in zip(side, tiles, strict=False)
        )

    own, visited = described(sides[0], heads, ROWS.value), described(sides[1], heads * group, config.block)
    ctas = math.prod(batch_heads) * turns * cdiv(arguments["params"].mask.rows, _ROWS)
    loaded = Operands(own, visited, heads * turns, group, turns)
    return launch(kernel, target, ctas=ctas, operands=loaded, **arguments, CONFIG=config)


def _forward(spec: ForwardSpec, target: Target, config: Float32Config) -> dict[str, jax.Array]:
    options, summary = spec.options, summarise(target, spec.options, spec.inputs)
    inputs, outputs = dense_mask.with_mask_checked(summary.packed, spec.inputs), forward_params.output_types(spec)
    mask = block_mask.for_tiles(target, summary, options, inputs, inputs.batch, (_ROWS, config.block), transposed=False)
    visited = _terms(inputs.key), _terms(inputs.value, padding.live_keys(summary, options, inputs))
    unwritten: dict[str, Any] = dict.fromkeys({"max_logits"} - outputs.keys())
    written = _launch(
        forward.hopper_attention_float32_forward,
        target,
        config,
        ((_terms(inputs.query),), visited),
        (*inputs.batch, inputs.query.shape[-2]),
        params=forward.Params(mask, score.function_of(options, inputs, inputs.batch)),
        outputs=outputs,
        **unwritten,
    )
    return results.with_residual(spec, written)


def _backward(spec: BackwardSpec, target: Target, config: Float32Config) -> dict[str, jax.Array]:
    if spec.accumulates:
        return dq_accum.added_by_xla(spec, lambda own: _backward(own, target, config))
    inputs, batch, statistics = spec.inputs, spec.batch, preprocess.preprocess(spec, target, rows=_ROWS).statistics
    masking = (summary := summarise(target, spec.options, inputs)), spec.options, inputs
    of_queries = tuple(_terms(x, padding.live_queries(*masking)) for x in (inputs.query, spec.cotangents.output_grad))
    of_keys = tuple(_terms(x, padding.live_keys(*masking)) for x in (inputs.key, inputs.value))
    score_fn, heads = score.function_of(spec.options, inputs, batch), inputs.query.shape[-2]

    def params(tile: tuple[int, int], transposed: bool) -> backward.Params:
        return backward.Params(statistics, block_mask.for_tiles(target, *masking, batch, tile, transposed), score_fn)

    computed = _launch(
        backward.hopper_attention_float32_query_grad,
        *(target, config, (of_queries, of_keys), (*batch, heads)),
        params=params((_ROWS, config.block), False),
        outputs={"query_grad": spec.wanted["query"], **delta_error.types(inputs, batch, False)},
    )
    tiles = math.prod(batch) * cdiv(inputs.key.shape[-3], _ROWS)
    count = splits.head_splits(spec, target, tiles)
    own_heads = count * spec.wanted["key"].shape[-2]
    turns = splits.query_splits(spec, target, tiles * own_heads, config.block)
    written = _launch(
        backward.hopper_attention_float32_key_value_grads,
        *(target, config, (of_keys, of_queries), (*batch, own_heads), heads // own_heads, turns),
        params=params((config.block, _ROWS), True),
        outputs=splits.key_grad_types(spec, count * turns),
    )
    computed |= {"query": computed.pop("query_grad")} | splits.summed(written, count * turns)
    computed |= launches.Gradients(spec, target, launches.choose(spec, target), summary, statistics).of_options()
    return results.gradients(spec, statistics, computed)


FORWARD = Backend("float32", Feature.WGMMA, pointers.why_not, _forward_config, _forward, applies=_applies)
BACKWARD = Backend("float32", Feature.WGMMA, pointers.why_not, _backward_config, _backward, applies=_applies)
