"""How the forward kernels are launched."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from triton import cdiv
from triton.language import constexpr

from jax_hopper.kernels.attention import block_mask, dense_mask, pack_gqa, padding, results, score
from jax_hopper.kernels.attention.sm90 import combine, mod_vectors, operands, promotion, schedule, token_scales, vectors
from jax_hopper.kernels.attention.sm90.config import ForwardConfig
from jax_hopper.kernels.attention.sm90.forward import hopper_attention_forward
from jax_hopper.kernels.attention.summaries import Summary, summarise
from jax_hopper.kernels.sm90.fragments import ROWS
from jax_hopper.spec.attention import pages
from jax_hopper.spec.attention.params import ForwardSpec, Inputs, Options, Saved, lengths, saved_types
from jax_hopper.toolchain.launch import launch
from jax_hopper.toolchain.target import Target


def _argument_bytes(arguments: Any) -> int:
    """At most so many pass to the worker warps through shared memory. A pointer may need aligning."""
    return sum(4 if isinstance(x, int | float) else 12 * isinstance(x, jax.Array) for x in jax.tree.leaves(arguments))


def run(
    spec: ForwardSpec, target: Target, config: ForwardConfig, kernel: Any = hopper_attention_forward
) -> dict[str, jax.Array]:
    options, inputs = spec.options, spec.inputs
    if options.page_size:
        inputs = inputs._replace(page_table=pages.live_table(options, inputs))
    summary, is_combined = summarise(target, options, inputs), config.is_combined(pack_gqa.has_sinks_by_head(inputs))
    # A mask is made into bits in the shape that the kernel sees, and only then.
    own = None if config.packs_gqa or is_combined else summary
    # Only values need their padding zeroed, since a NaN in a hidden query or key is masked with its score.
    shown = own or summary._replace(packed=None)
    live, inputs = padding.live_keys(shown, options, inputs), padding.with_live_scales(shown, options, inputs)
    if is_combined:
        # The splits are a further batch axis, along which the inputs are the same.
        batch = (*inputs.batch, config.splits)
        inputs, live = jax.tree.map(lambda x: jnp.expand_dims(x, len(batch) - 1), (inputs._replace(sinks=None), live))
        partial = _launch(kernel, spec._replace(inputs=inputs), target, config, None, live, batch)
        written = {"max_logits": partial.pop("max_logits").max(-3)} if options.with_max_logits else {}
        written |= combine.combine(spec, target, Saved(**partial))
    else:
        written = _launch(kernel, spec._replace(inputs=inputs), target, config, own, live, inputs.batch)
    if options.with_max_logits:
        # The kernel's maximum passes over NaN.
        written["max_logits"] = jnp.where(jnp.isnan(written["log_sums"]), jnp.nan, written["max_logits"])
    return results.with_residual(spec, written)


def _score_function(options: Options, inputs: Inputs, batch: tuple[int, ...]) -> score.ScoreFunction:
    fn = score.function_of(options, inputs, batch)
    if inputs.key.itemsize == 1:
        # A tile applies the scale of the keys and the powers of the queries. The unit may hold the fixed scale.
        return fn._replace(is_product=constexpr(False), fixed_scale=1.0 if fn.is_product else fn.fixed_scale)
    return fn


def _launch(
    kernel: Any,
    spec: ForwardSpec,
    target: Target,
    config: ForwardConfig,
    summary: Summary | None,
    live: jax.Array | None,
    batch: tuple[int, ...],
) -> dict[str, jax.Array]:
    options, inputs, group = spec.options, spec.inputs, pack_gqa.group_size(spec.inputs) if config.packs_gqa else 1
    if group > 1:
        # TMA packs the queries as it loads them, and unpacks the output.
        options, inputs = pack_gqa.packed(options, inputs, operands.packed_members(group))
    summary = summary or summarise(target, options, inputs)
    inputs = dense_mask.with_mask_checked(summary.packed, inputs)
    heads, (length, key_length) = inputs.query.shape[-2], lengths(options, inputs)
    query, starts, paging = spec.inputs.query, None, None
    if inputs.page_table is not None and options.page_size:
        paging = operands.tma_pages(inputs.page_table, options.page_size, batch, config.block_n)
    if spec.inputs.ragged_query is not None and spec.inputs.ragged_rows is not None:
        query, starts = spec.inputs.ragged_query, operands.first_rows(spec.inputs.ragged_rows, batch)
    mask = block_mask.for_tiles(
        target, summary, options, inputs, batch, (config.block_m, config.block_n), transposed=False
    )
    options, inputs = mod_vectors.tabulated(target, options, inputs)
    by_query, by_key = vectors.arrays(options, inputs, transposed=False)
    scales = token_scales.of(inputs, batch)

    def operand(array: jax.Array, rows: int, width: int, **more: Any) -> operands.TmaOperand:
        return operands.tma_operand(array, batch, heads, (rows, width), box=config.box_columns(width), **more)

    reads: dict[str, Any] = {
        "query": operand(query, ROWS.value, config.key_width, pages=starts, group=group),
        "key": operand(inputs.key, config.block_n, config.key_width, pages=paging),
        "value": operand(inputs.value, config.block_n, config.value_width, live=live, pages=paging),
        "by_query": vectors.describe(by_query, batch, heads, length, ROWS.value),
        "by_key": vectors.describe(by_key, batch, heads, key_length, config.block_n).with_scales(scales),
        **vectors.without_lookups(options, inputs, mask, _score_function(options, inputs, batch)),
        "splits": config.splits if config.splits > 1 else None,
    }
    reads |= {name: reads[name]._replace(is_read_once=constexpr(config.reads_once)) for name in ("key", "value")}
    words = vectors.words(" ".join(by_query), config.block_m), vectors.words(reads["by_key"].names, config.block_n)
    config = config.with_room(_argument_bytes(reads), *words, spec.with_remainder)
    scheduled = schedule.for_queries(
        ForwardSpec(options, inputs, spec.wanted), target, batch, cdiv(length, config.block_m), inputs[1:3]
    )
    own = saved_types(spec.inputs, spec.with_remainder)
    types = {name: x.update(shape=batch + x.shape[len(batch) :]) for name, x in own.items()}
    outputs: dict[str, Any] = {name: types.pop(name) for name in ("log_sums", "shifts")}
    if options.with_max_logits:
        outputs["max_logits"] = outputs["shifts"]
    if spec.with_remainder:
        outputs["totals"] = promotion.totals_type(scheduled["ctas"] * config.consumers, config.value_width)
    outputs |= {name: operands.descriptor(like, ROWS.value, config.output_width, group) for name, like in types.items()}
    reads |= {name: None for name in ("max_logits", "totals", "remainder") if name in {*kernel.arg_names} - {*outputs}}
    written = launch(
        kernel,
        target,
        **reads,
        **scheduled,
        outputs=outputs,
        is_self_tested=paging is None and not options.mods and query.itemsize > 1,
        CONFIG=dataclasses.replace(config, packs_gqa=False, splits=1),
    )
    return {name: x for name, x in written.items() if name in (*Saved._fields, "max_logits")}
