"""How the backward kernel is launched, with the kernels before and after it."""

import math
from dataclasses import replace
from typing import Any

import jax
from triton import cdiv

from jax_hopper.kernels.attention import block_mask, padding, preprocess, results, score, splits
from jax_hopper.kernels.attention.gradients import launches
from jax_hopper.kernels.attention.sm90 import (
    diagonals_launch,
    dq_accum,
    dq_semaphore,
    mod_vectors,
    operands,
    schedule,
    vectors,
)
from jax_hopper.kernels.attention.sm90.backward import hopper_attention_backward
from jax_hopper.kernels.attention.sm90.backward_producer import Operands
from jax_hopper.kernels.attention.sm90.config import BackwardConfig
from jax_hopper.kernels.attention.summaries import Summary, summarise
from jax_hopper.kernels.common.strided import strided
from jax_hopper.kernels.sm90.atomics import SEMAPHORE_WORDS
from jax_hopper.spec.attention.delta_error import LOGIT_GRADS
from jax_hopper.spec.attention.dq_accum import accum_type
from jax_hopper.spec.attention.params import DQ_ACCUM, BackwardSpec, lengths
from jax_hopper.toolchain.launch import launch
from jax_hopper.toolchain.target import Target


def run(spec: BackwardSpec, target: Target, config: BackwardConfig) -> dict[str, jax.Array]:
    options, inputs, batch = spec.options, spec.inputs, spec.batch
    summary, (length, heads) = summarise(target, spec.options, spec.inputs), inputs.query.shape[-3:-1]
    blocks = math.prod(batch) * heads * cdiv(length, config.block_m)
    statistics, control = preprocess.preprocess(spec, target, SEMAPHORE_WORDS.value * blocks)
    per_query = {name: getattr(statistics, name).reshape(*batch, heads, -1) for name in ("offsets", "shifts", "deltas")}
    mask = block_mask.for_tiles(target, summary, options, inputs, batch, config.tile, transposed=True)
    options, inputs = mod_vectors.tabulated(target, options, inputs)
    reads = vectors.without_lookups(options, inputs, mask, score.function_of(options, inputs, batch))
    visits = dq_semaphore.visits_of(summary, spec, config)
    batch_heads = math.prod(batch) * spec.wanted["key"].shape[-2] * config.head_splits
    tiles = cdiv(mask.rows, config.tile[1])
    order = schedule.order(spec, batch_heads, tiles, *schedule.backward_swizzles(spec, target, config, tiles))
    query_grad = spec.wanted["query"]
    earlier: dict[str, Any] = {"accum": spec.dq_accum} if visits.earlier else {}
    outputs = {
        **({} if earlier else {"accum": accum_type(inputs.query, batch)}),
        "query_grad": query_grad.update(shape=(1,)) if visits.later else query_grad,
        **splits.key_grad_types(spec, config.head_splits),
    }
    written = launch(
        hopper_attention_backward,
        target,
        ctas=min(batch_heads * tiles, target.multiprocessors // config.ctas),
        cluster=config.ctas,
        operands=_operands(spec._replace(options=options, inputs=inputs), config, summary, per_query),
        **reads | earlier,
        shifts=strided(per_query["shifts"][..., None, :], batch),
        schedule=(control, *order),
        visits=visits,
        first_semaphore=control.size - SEMAPHORE_WORDS.value * blocks,
        outputs=outputs,
        updates=("schedule", *earlier),
        is_self_tested=not options.mods,
        # The code is the same for any splits.
        CONFIG=replace(config, head_splits=1),
    )
    # Between a ring's first and last call, a block that no tile visits just stays as it is.
    if dq_semaphore.may_miss_blocks(visits) and not (visits.earlier and visits.later):
        written |= launch(
            dq_accum.hopper_attention_backward_postprocess,
            target,
            ctas=blocks,
            visits=visits,
            score_fn=reads["score_fn"],
            accum=written["accum"],
            query_grad=written["query_grad"],
            outputs={},
            updates=("accum", "query_grad"),
            SIZE=config.key_size,
            BLOCK_N=config.tile[1],
        )
    computed = splits.summed(written, config.head_splits)
    computed |= {DQ_ACCUM: written["accum"]} if visits.later else {"query": written["query_grad"]}
    computed |= (by_distance := diagonals_launch.gradients(spec, target, summary, statistics))
    rest = spec._replace(wanted={name: x for name, x in spec.wanted.items() if name not in by_distance})
    if rest.wanted.keys() & {"bias", "scale", LOGIT_GRADS, *spec.options.operand_derivatives}:
        computed |= launches.Gradients(rest, target, launches.choose(rest, target), summary, statistics).of_options()
    return results.gradients(spec, statistics, computed)


def _operands(
    spec: BackwardSpec, config: BackwardConfig, summary: Summary, statistics: dict[str, jax.Array]
) -> Operands:
    options, inputs, batch = spec.options, spec.inputs, spec.batch
    query_heads, heads = inputs.query.shape[-2], spec.wanted["key"].shape[-2] * config.head_splits
    (queries, keys), (by_query, by_key) = lengths(options, inputs), vectors.arrays(options, inputs, transposed=True)
    by_query = {name: statistics[name] for name in vectors.statistics_names(inputs, config)} | by_query

    def of_queries(array: jax.Array, width: int, live: jax.Array | None = None) -> operands.TmaOperand:
        return operands.tma_operand(array, batch, query_heads, (config.block_m, width), live)

    def of_keys(array: jax.Array, width: int, live: jax.Array | None = None) -> operands.TmaOperand:
        return operands.tma_operand(array, batch, heads, (config.block_n, width), live)

    return Operands(
        of_queries(inputs.query, config.key_width, padding.live_queries(summary, options, inputs)),
        of_keys(inputs.key, config.key_width, padding.live_keys(summary, options, inputs)),
        of_keys(inputs.value, config.value_width),
        of_queries(spec.cotangents.output_grad, config.value_width),
        vectors.describe(by_query, batch, query_heads, queries, config.block_m),
        vectors.describe(by_key, batch, query_heads, keys, config.block_n),
        query_heads,
        heads,
    )
