"""How the backward kernel is launched, with the kernels before and after it."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from triton import cdiv
from triton.experimental.gluon import language as gl

from jax_hopper.kernels.attention import block_mask, dense_mask, padding, preprocess, results, score, splits
from jax_hopper.kernels.attention.gradients import launches
from jax_hopper.kernels.attention.sm90 import dq_accum, operands, schedule
from jax_hopper.kernels.attention.sm90.backward import hopper_attention_backward
from jax_hopper.kernels.attention.sm90.config import BackwardConfig
from jax_hopper.kernels.sm90.fragments import ROWS
from jax_hopper.spec.attention.dq_accum import added_by_xla
from jax_hopper.spec.attention.params import DQ_ACCUM, BackwardSpec
from jax_hopper.toolchain.launch import TensorDescriptor, launch
from jax_hopper.toolchain.target import Target

# As many as an SM holds at once.
_POSTPROCESS_WARPS = 32


def run(spec: BackwardSpec, target: Target, config: BackwardConfig) -> dict[str, jax.Array]:
    if spec.accumulates and (not config.computes_dq or spec.inputs.scale is not None):
        return added_by_xla(spec, lambda own: run(own, target, config))
    packed, columns = dense_mask.pack(target, spec.inputs.mask), dq_accum.columns(config.key_size)
    heads = spec.wanted["key"].shape[-2] * config.head_splits
    mask = block_mask.for_tiles(packed, spec.options, spec.inputs, spec.batch, (config.block_m, config.block_n), True)
    needs_zeros = config.computes_dq and not config.fuses_dq and spec.dq_accum is None
    words = dq_accum.control_words(math.prod(spec.batch) * heads * config.fuses_dq)
    statistics, control, zeros = preprocess.preprocess(spec, target, columns * needs_zeros, words)
    accum = zeros if spec.dq_accum is None else spec.dq_accum.reshape(-1, columns)
    layout = _layout(spec, heads, statistics.padded_length)
    reads = {**_reads(spec, config, packed, statistics, heads), "mask": mask, "heads": heads, "layout": layout}
    written = _passes(spec, target, config, reads, control, accum)
    computed = splits.summed(written, config.head_splits)
    if DQ_ACCUM in spec.wanted:
        computed[DQ_ACCUM] = written["accum"].reshape(spec.wanted[DQ_ACCUM].shape)
    elif config.computes_dq:
        computed["query"] = _postprocess(spec, target, written, layout)
    if not config.computes_dq or "bias" in spec.wanted or "scale" in spec.wanted:
        others = launches.Gradients(spec, target, launches.choose(spec, target), packed, statistics)
        computed |= ({} if config.computes_dq else others.of_query()) | others.of_options()
    return results.gradients(spec, statistics, computed)


def _layout(spec: BackwardSpec, heads: int, padded_length: int) -> dq_accum.DqLayout:
    (length, query_heads, size), per_head = spec.inputs.query.shape[-3:], padded_length // ROWS.value
    blocks = math.prod(spec.batch) * query_heads * per_head, per_head, per_head * query_heads // heads
    scale = 1.0 if spec.options.fixed_scale is None else spec.options.fixed_scale
    return dq_accum.DqLayout(length, query_heads, *blocks, scale, gl.constexpr(size))


def _reads(
    spec: BackwardSpec, config: BackwardConfig, packed: Any, statistics: preprocess.Statistics, heads: int
) -> dict[str, Any]:
    options, inputs, flat = spec.options, spec.inputs, gl.NVMMASharedLayout(0, 32, rank=1)
    offsets, shifts, deltas = (TensorDescriptor.from_array(x, [config.block_m], flat) for x in statistics[:3])

    def by_query(array: jax.Array, width: int, live: jax.Array | None = None) -> operands.TmaOperand:
        return operands.tma_operand(array, spec.batch, statistics.heads, (config.block_m, width), live)

    def by_key(array: jax.Array, width: int, live: jax.Array | None = None) -> operands.TmaOperand:
        return operands.tma_operand(array, spec.batch, heads, (config.block_n, width), live)

    return {
        "query": by_query(inputs.query, config.key_width, padding.live_queries(packed, options, inputs)),
        "key": by_key(inputs.key, config.key_width, padding.live_keys(packed, options, inputs)),
        "value": by_key(inputs.value, config.value_width),
        "output_grad": by_query(spec.cotangents.output_grad, config.value_width),
        "statistics": statistics._replace(offsets=offsets, shifts=shifts, deltas=deltas),
        "score_fn": score.function_of(options, inputs, spec.batch),
    }


def _passes(
    spec: BackwardSpec, target: Target, first: BackwardConfig, reads: Any, control: jax.Array, accum: jax.Array
) -> dict[str, jax.Array]:
    batch_heads, tiles = math.prod(spec.batch) * reads["heads"], cdiv(reads["mask"].rows, first.block_n)
    order = schedule.order(spec, batch_heads, tiles, *schedule.backward_swizzles(spec, target, first, tiles))
    types = {
        "accum": jax.ShapeDtypeStruct(
            (reads["layout"].blocks * ROWS.value, dq_accum.columns(first.key_size)), jnp.float32
        ),
        "query_grad": results.query_grad_type(spec),
        **splits.key_grad_types(spec, first.head_splits),
    }
    written: dict[str, jax.Array] = {}
    for config in first.passes:
        is_output = config.fuses_dq, config.fuses_dq, config.computes_dk, config.computes_dv
        outputs = {name: like for (name, like), is_made in zip(types.items(), is_output, strict=True) if is_made}
        updated = {"accum": accum} if config.computes_dq and not config.fuses_dq else {}
        written |= launch(
            hopper_attention_backward,
            target,
            ctas=min(batch_heads * tiles, target.multiprocessors),
            **reads | {name: updated.get(name) for name in types if name not in outputs},
            schedule=(written["schedule"].at[0].set(0) if written else control, *order),
            outputs=outputs,
            updates=("schedule", *updated),
            is_self_tested=True,
            CONFIG=config,
        )
    return written


def _postprocess(spec: BackwardSpec, target: Target, written: dict[str, jax.Array], layout: Any) -> jax.Array:
    begun: dict[str, Any] = {"query_grad": written["query_grad"]} if "query_grad" in written else {}
    return launch(
        dq_accum.hopper_attention_backward_postprocess,
        target,
        ctas=min(dq_accum.STRIPS.value * layout.blocks, _POSTPROCESS_WARPS * target.multiprocessors),
        accum=written["accum"],
        control=written["schedule"],
        layout=layout,
        **begun,
        outputs={} if begun else {"query_grad": results.query_grad_type(spec)},
        updates=tuple(begun),
        warps=1,
    )["query_grad"]
