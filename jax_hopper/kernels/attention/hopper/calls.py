"""What the Hopper kernels take, and how they are launched."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from triton import cdiv

from jax_hopper.kernels.attention import dense_mask, padding, pages, results, scoring, sharing, visibility
from jax_hopper.kernels.attention.hopper import operands, order, promotion, tiles
from jax_hopper.kernels.attention.hopper.forward import hopper_attention_forward
from jax_hopper.kernels.attention.hopper.passes import Passes
from jax_hopper.kernels.attention.portable import calls as portable
from jax_hopper.kernels.attention.problem import (
    Cotangents,
    Inputs,
    Options,
    Outputs,
    Saved,
    Wanted,
    is_decoding,
    lengths,
)
from jax_hopper.kernels.hopper.fragments import ROWS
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


def _forward_tiles(options: Options, inputs: Inputs) -> tiles.Forward:
    span = min(inputs.query.shape[-3], order.typical_span(options, inputs))
    is_plain = (
        set(inputs.given()) <= {"query", "key", "value", "sinks", "key_start", "key_stop"} and options.softcap is None
    )
    loads_per_score = inputs.bias is not None or inputs.query_noise is not None
    return tiles.forward((inputs.query.shape[-1], inputs.value.shape[-1]), span, is_plain, loads_per_score)


def _argument_bytes(arguments: Any) -> int:
    """At most so many pass to the worker warps through shared memory. A pointer may need aligning."""
    return sum(4 if isinstance(x, int | float) else 12 * isinstance(x, jax.Array) for x in jax.tree.leaves(arguments))


def forward(target: Target, options: Options, inputs: Inputs, with_remainder: bool) -> Outputs:
    inputs = dense_mask.with_mask_checked(target, inputs)
    batch, shape = inputs.batch, _forward_tiles(options, inputs)
    (heads, size), (key_heads, value_size) = inputs.query.shape[-2:], inputs.value.shape[-2:]
    length, key_length = lengths(options, inputs)
    paging = (pages.live_table(options, inputs), options.page_size) if options.page_size else None
    view = visibility.describe(target, options, inputs, batch, (shape.queries, shape.keys), transposed=False)
    live = padding.live_keys(target, options, inputs)
    problems, count = math.prod(batch) * heads, cdiv(length, shape.queries)
    cohort = max(1, order.L2_BUDGET // (2 * key_length * (size + value_size))) * (heads // key_heads)
    output = jax.ShapeDtypeStruct((*batch, length, heads, value_size), inputs.query.dtype)
    per_query = jax.ShapeDtypeStruct((*batch, heads, length), jnp.float32)
    # Only values need their padding cleared, since a NaN in a hidden query or key is masked with its score.
    reads: dict[str, Any] = {
        "query": operands.describe(inputs.query, batch, heads, (ROWS.value, shape.key_width)),
        "key": operands.describe(inputs.key, batch, heads, (shape.keys, shape.key_width), None, paging),
        "value": operands.describe(inputs.value, batch, heads, (shape.keys, shape.value_width), live, paging),
        "view": view,
        "rule": scoring.describe(options, inputs, batch),
    }
    types, unwritten = results.output_types(output, with_remainder)
    blocks, scratch = min(problems * count, target.multiprocessors), {}
    if with_remainder:
        shape = shape.with_room_for_remainder(_argument_bytes(reads))
        scratch["totals"] = promotion.totals_type(blocks * shape.groups, shape.value_width)
    else:
        unwritten["totals"] = None
    written = launch(
        hopper_attention_forward,
        target,
        blocks=blocks,
        **(reads | unwritten),
        schedule=order.schedule(jnp.zeros(1, jnp.int32), problems, count, cohort, sharing.enough_tiles(target), view),
        outputs={
            "log_sums": per_query,
            "shifts": per_query,
            **scratch,
            **{name: operands.descriptor(like, ROWS.value, shape.output_width) for name, like in types.items()},
        },
        updates=("schedule",),
        is_self_tested=paging is None,
        TILES=shape,
    )
    return results.outputs(options, inputs, Saved(**{name: x for name, x in written.items() if name in Saved._fields}))


def backward(
    target: Target,
    options: Options,
    inputs: Inputs,
    saved: Saved,
    cotangents: Cotangents,
    wanted: Wanted,
    running_sums: jax.Array | None = None,
) -> dict[str, jax.Array]:
    """Atomic additions come in no fixed order, so a `reproducible` query gradient takes a second pass."""
    passes = Passes(target, options, inputs, wanted, running_sums)
    prepared = passes.prepare(saved, cotangents)
    computed = passes.gradients(prepared, cotangents.output)
    if options.reproducible or "bias" in wanted or "scale" in wanted:
        borrowed = portable.Passes(target, options, inputs, cotangents, prepared.statistics, wanted)
        if options.reproducible:
            computed |= borrowed.query_grad()
        computed |= borrowed.option_grads()
    return results.gradients(options, inputs, cotangents, prepared.statistics, wanted, computed)
