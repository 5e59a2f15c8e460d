"""How the forward kernel is launched."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from triton import cdiv

from jax_hopper.kernels.attention import block_mask, dense_mask, padding, results, score
from jax_hopper.kernels.attention.sm90 import operands, promotion, schedule, vectors
from jax_hopper.kernels.attention.sm90.config import ForwardConfig
from jax_hopper.kernels.attention.sm90.forward import hopper_attention_forward
from jax_hopper.kernels.attention.summaries import summarise
from jax_hopper.kernels.sm90.fragments import ROWS
from jax_hopper.spec.attention import pages
from jax_hopper.spec.attention.params import ForwardSpec, lengths, saved_types
from jax_hopper.toolchain.launch import launch
from jax_hopper.toolchain.target import Target


def _argument_bytes(arguments: Any) -> int:
    """At most so many pass to the worker warps through shared memory. A pointer may need aligning."""
    return sum(4 if isinstance(x, int | float) else 12 * isinstance(x, jax.Array) for x in jax.tree.leaves(arguments))


def run(spec: ForwardSpec, target: Target, config: ForwardConfig) -> dict[str, jax.Array]:
    options, summary = spec.options, summarise(target, spec.options, spec.inputs)
    inputs = dense_mask.with_mask_checked(summary.packed, spec.inputs)
    batch, heads, (length, key_length) = inputs.batch, inputs.query.shape[-2], lengths(options, inputs)
    paging = (pages.live_table(options, inputs), options.page_size) if options.page_size else None
    mask = block_mask.for_tiles(summary, options, inputs, batch, (config.block_m, config.block_n), transposed=False)
    # Only values need their padding zeroed, since a NaN in a hidden query or key is masked with its score.
    live = padding.live_keys(summary, options, inputs)
    by_query, by_key = vectors.arrays(options, inputs)
    reads: dict[str, Any] = {
        "query": operands.tma_operand(inputs.query, batch, heads, (ROWS.value, config.key_width)),
        "key": operands.tma_operand(inputs.key, batch, heads, (config.block_n, config.key_width), None, paging),
        "value": operands.tma_operand(inputs.value, batch, heads, (config.block_n, config.value_width), live, paging),
        "by_query": vectors.describe(by_query, batch, heads, length, ROWS.value),
        "by_key": vectors.describe(by_key, batch, heads, key_length, config.block_n),
        **vectors.without_lookups(mask, score.function_of(options, inputs, batch)),
    }
    config = config.with_room(_argument_bytes(reads), len(by_query), len(by_key), spec.with_remainder)
    batch_heads, tiles = math.prod(batch) * heads, cdiv(length, config.block_m)
    ctas, types = min(batch_heads * tiles, target.multiprocessors), saved_types(inputs, spec.with_remainder)
    outputs: dict[str, Any] = {name: types.pop(name) for name in ("log_sums", "shifts")}
    if spec.with_remainder:
        outputs["totals"] = promotion.totals_type(ctas * config.consumers, config.value_width)
    else:
        reads |= {"totals": None, "remainder": None}
    outputs |= {name: operands.descriptor(like, ROWS.value, config.output_width) for name, like in types.items()}
    order = schedule.query_order(spec, target, batch, tiles, inputs[1:3])
    written = launch(
        hopper_attention_forward,
        target,
        ctas=ctas,
        **reads,
        schedule=(jnp.zeros(1, jnp.int32), *order),
        outputs=outputs,
        updates=("schedule",),
        is_self_tested=paging is None,
        CONFIG=config,
    )
    return results.with_residual(spec, written)
