"""What the Hopper kernels take, and how they are launched."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from triton import cdiv

from jax_hopper.kernels.attention import block_mask, dense_mask, padding, results, score, splits
from jax_hopper.kernels.attention.gradients import launches
from jax_hopper.kernels.attention.sm90 import heuristics, operands, promotion, schedule
from jax_hopper.kernels.attention.sm90.backward_launch import Passes
from jax_hopper.kernels.attention.sm90.forward import hopper_attention_forward
from jax_hopper.kernels.sm90.fragments import ROWS
from jax_hopper.spec.attention import pages
from jax_hopper.spec.attention.params import Cotangents, Inputs, Options, Outputs, Saved, Wanted, is_decoding, lengths
from jax_hopper.toolchain.launch import launch
from jax_hopper.toolchain.target import Target


def why_not_for(_: Target, options: Options, types: Mapping[str, Any]) -> str | None:
    dtype, sizes = types["query"].dtype, (types["query"].shape[-1], types["value"].shape[-1])
    if dtype not in (jnp.bfloat16, jnp.float16):
        return f"takes bfloat16 and float16, got {dtype}"
    if not isinstance(options.precision, jax.lax.Precision):
        return f"takes a precision of default, high or highest, got {options.precision}"
    if any(size % 8 or size > 256 for size in sizes):
        return f"takes head sizes that are multiples of 8 up to 256, got {sizes[0]} and {sizes[1]}"
    if options.page_size and not is_decoding(*lengths(options, Inputs(**types))):
        if (stored := {types["key"].dtype, types["value"].dtype}) != {dtype}:
            return f"takes a prefill only with pages of the query's dtype, {dtype}, got {', '.join(map(str, stored))}"
        if options.page_size % 8:
            return f"takes a prefill only with pages of a multiple of 8 slots, got {options.page_size}"
    return None


def _forward_config(options: Options, inputs: Inputs) -> heuristics.ForwardConfig:
    span = min(inputs.query.shape[-3], schedule.typical_span(options, inputs))
    is_plain = (
        set(inputs.given()) <= {"query", "key", "value", "sinks", "key_start", "key_stop"} and options.softcap is None
    )
    loads_per_score = inputs.bias is not None or inputs.query_noise is not None
    return heuristics.forward((inputs.query.shape[-1], inputs.value.shape[-1]), span, is_plain, loads_per_score)


def _argument_bytes(arguments: Any) -> int:
    """At most so many pass to the worker warps through shared memory. A pointer may need aligning."""
    return sum(4 if isinstance(x, int | float) else 12 * isinstance(x, jax.Array) for x in jax.tree.leaves(arguments))


def forward(target: Target, options: Options, inputs: Inputs, with_remainder: bool) -> Outputs:
    inputs = dense_mask.with_mask_checked(target, inputs)
    batch, config = inputs.batch, _forward_config(options, inputs)
    (heads, size), (key_heads, value_size) = inputs.query.shape[-2:], inputs.value.shape[-2:]
    length, key_length = lengths(options, inputs)
    paging = (pages.live_table(options, inputs), options.page_size) if options.page_size else None
    mask = block_mask.for_tiles(target, options, inputs, batch, (config.block_m, config.block_n), transposed=False)
    live = padding.live_keys(target, options, inputs)
    batch_heads, count = math.prod(batch) * heads, cdiv(length, config.block_m)
    swizzle = max(1, schedule.L2_BUDGET // (2 * key_length * (size + value_size))) * (heads // key_heads)
    output = jax.ShapeDtypeStruct((*batch, length, heads, value_size), inputs.query.dtype)
    per_query = jax.ShapeDtypeStruct((*batch, heads, length), jnp.float32)
    # Only values need their padding zeroed, since a NaN in a hidden query or key is masked with its score.
    reads: dict[str, Any] = {
        "query": operands.tma_operand(inputs.query, batch, heads, (ROWS.value, config.key_width)),
        "key": operands.tma_operand(inputs.key, batch, heads, (config.block_n, config.key_width), None, paging),
        "value": operands.tma_operand(inputs.value, batch, heads, (config.block_n, config.value_width), live, paging),
        "mask": mask,
        "score_fn": score.function_of(options, inputs, batch),
    }
    types, unwritten = results.output_types(output, with_remainder)
    blocks, scratch = min(batch_heads * count, target.multiprocessors), {}
    if with_remainder:
        config = config.with_room_for_remainder(_argument_bytes(reads))
        scratch["totals"] = promotion.totals_type(blocks * config.consumers, config.value_width)
    else:
        unwritten["totals"] = None
    written = launch(
        hopper_attention_forward,
        target,
        ctas=blocks,
        **(reads | unwritten),
        schedule=schedule.schedule(
            jnp.zeros(1, jnp.int32), batch_heads, count, swizzle, splits.enough_tiles(target), mask
        ),
        outputs={
            "log_sums": per_query,
            "shifts": per_query,
            **scratch,
            **{name: operands.descriptor(like, ROWS.value, config.output_width) for name, like in types.items()},
        },
        updates=("schedule",),
        is_self_tested=paging is None,
        CONFIG=config,
    )
    return results.outputs(options, inputs, Saved(**{name: x for name, x in written.items() if name in Saved._fields}))


def backward(
    target: Target,
    options: Options,
    inputs: Inputs,
    saved: Saved,
    cotangents: Cotangents,
    wanted: Wanted,
    dq_accum: jax.Array | None = None,
) -> dict[str, jax.Array]:
    """Atomic additions come in no fixed order, so a `reproducible` query gradient takes a second pass."""
    passes = Passes(target, options, inputs, wanted, dq_accum)
    preprocessed = passes.run_preprocess(saved, cotangents)
    computed = passes.gradients(preprocessed, cotangents.output)
    if options.reproducible or "bias" in wanted or "scale" in wanted:
        borrowed = launches.Passes(target, options, inputs, cotangents, preprocessed.statistics, wanted)
        if options.reproducible:
            computed |= borrowed.query_grad()
        computed |= borrowed.option_grads()
    return results.gradients(options, inputs, cotangents, preprocessed.statistics, wanted, computed)
