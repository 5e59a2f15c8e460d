"""What the Hopper kernels take, and how they are launched."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from triton import cdiv
from triton.experimental.gluon import language as gl

from jax_hopper.kernels.attention import blocks, pages, results, scoring, sharing, statistics, visibility
from jax_hopper.kernels.attention.hopper import operands, query_sums, tiles
from jax_hopper.kernels.attention.hopper.backward import hopper_attention_backward
from jax_hopper.kernels.attention.hopper.forward import hopper_attention_forward
from jax_hopper.kernels.attention.portable.calls import Passes
from jax_hopper.kernels.attention.problem import (
    RUNNING_SUMS,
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
from jax_hopper.toolchain.launch import TensorDescriptor, launch
from jax_hopper.toolchain.target import Target

# Each half of the L2 cache keeps its own copy of what its multiprocessors read, and outputs pass through it too.
_L2_BUDGET = 12 << 20
_MOST_TILES = 2**30


def why_not_for(_: Target, options: Options, types: Mapping[str, Any]) -> str | None:
    dtype, sizes = types["query"].dtype, (types["query"].shape[-1], types["value"].shape[-1])
    if dtype not in (jnp.bfloat16, jnp.float16):
        return f"takes bfloat16 and float16, got {dtype}"
    if any(size % 8 or size > 256 for size in sizes):
        return f"takes head sizes that are multiples of 8 up to 256, got {sizes[0]} and {sizes[1]}"
    if options.page_size and not is_decoding(*lengths(options, Inputs(**types))):
        if (stored := {types["key"].dtype, types["value"].dtype}) != {dtype}:
            return f"takes a prefill only with pages of the query's dtype, {dtype}, got {', '.join(map(str, stored))}"
        if options.page_size % 8:
            return f"takes a prefill only with pages of a multiple of 8 slots, got {options.page_size}"
    return None


def _schedule(
    counter: jax.Array, problems: int, length: int, cohort: int, view: visibility.Visibility
) -> tuple[Any, ...]:
    """The fields of a `Schedule`. Tiles of equal length need no cohorts, and share more of L2 without."""
    if problems * length > _MOST_TILES:
        raise ValueError(
            f"The hopper kernel counts up to {_MOST_TILES} tiles, got {problems * length}. Split the batch."
        )
    return counter, problems, length, 1 if visibility.is_even(view) else max(1, min(cohort, problems))


def _forward_tiles(options: Options, inputs: Inputs) -> tiles.Forward:
    queries, keys = lengths(options, inputs)
    behind, ahead = blocks.reach(options, queries, keys)
    span = min(queries // 2 + ahead + 1, keys) - max(queries // 2 - behind, 0)
    is_plain = (
        set(inputs.given()) <= {"query", "key", "value", "sinks", "key_start", "key_stop"} and options.softcap is None
    )
    loads_per_score = inputs.bias is not None or inputs.query_noise is not None
    return tiles.forward(
        (inputs.query.shape[-1], inputs.value.shape[-1]), min(queries, span), is_plain, loads_per_score
    )


def forward(target: Target, options: Options, inputs: Inputs) -> Outputs:
    batch, shape = inputs.batch, _forward_tiles(options, inputs)
    (heads, size), (key_heads, value_size) = inputs.query.shape[-2:], inputs.value.shape[-2:]
    length, key_length = lengths(options, inputs)
    paging = (pages.live_table(options, inputs), options.page_size) if options.page_size else None
    view = visibility.describe(target, options, inputs, batch, (shape.queries, shape.keys), transposed=False)
    problems, count = math.prod(batch) * heads, cdiv(length, shape.queries)
    cohort = max(1, _L2_BUDGET // (2 * key_length * (size + value_size))) * (heads // key_heads)
    output = jax.ShapeDtypeStruct((*batch, length, heads, value_size), inputs.query.dtype)
    per_query = jax.ShapeDtypeStruct((*batch, heads, length), jnp.float32)
    written = launch(
        hopper_attention_forward,
        target,
        blocks=min(problems * count, target.multiprocessors),
        # A NaN in a hidden query or key is masked with its score. Only values need their tails cleared.
        query=operands.describe(inputs.query, batch, heads, (ROWS.value, shape.key_width)),
        key=operands.describe(inputs.key, batch, heads, (shape.keys, shape.key_width), None, paging),
        value=operands.describe(inputs.value, batch, heads, (shape.keys, shape.value_width), inputs.key_length, paging),
        view=view,
        rule=scoring.describe(options, inputs, batch),
        schedule=_schedule(jnp.zeros(1, jnp.int32), problems, count, cohort, view),
        outputs={
            "log_sums": per_query,
            "shifts": per_query,
            "output": operands.descriptor(output, ROWS.value, shape.output_width),
        },
        updates=("schedule",),
        is_self_tested=paging is None,
        TILES=shape,
    )
    return results.outputs(options, inputs, Saved(*(written[name] for name in Saved._fields)))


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
    batch, columns = wanted["query"].shape[:-3], query_sums.columns(inputs.query.shape[-1])
    needs_zeros = not options.reproducible and running_sums is None
    prepared = statistics.prepare(target, saved, cotangents, batch, columns if needs_zeros else 0)
    if running_sums is not None:
        prepared = prepared._replace(zeros=running_sums.reshape(-1, columns))
    computed = _main_passes(target, options, inputs, cotangents.output, prepared, wanted)
    if options.reproducible or inputs.bias is not None:
        passes = Passes(target, options, inputs, cotangents, prepared.statistics, wanted)
        if options.reproducible:
            computed["query"] = passes.query_grad()
        if inputs.bias is not None:
            computed["bias"] = passes.bias_grad()
    return results.gradients(options, inputs, prepared.statistics, wanted, computed)


def _main_passes(
    target: Target,
    options: Options,
    inputs: Inputs,
    output_grad: jax.Array,
    prepared: statistics.Prepared,
    wanted: Wanted,
) -> dict[str, jax.Array]:
    batch = wanted["query"].shape[:-3]
    (length, heads, size), (key_length, _, value_size) = inputs.query.shape[-3:], inputs.value.shape[-3:]
    rule = scoring.describe(options, inputs, batch)
    is_rich = any(part is not None for part in (rule.softcap, rule.bias, rule.dropout))
    passes = tiles.backward((size, value_size), is_rich, not options.reproducible)
    shape = passes[0]
    view = visibility.describe(target, options, inputs, batch, (shape.queries, shape.keys), transposed=True)
    count = cdiv(key_length, shape.keys)
    partial = sharing.KeyGradients(target, heads, math.prod(batch) * count, wanted)
    problems = math.prod(batch) * partial.heads
    cohort = _L2_BUDGET // (length * (6 * size + 2 * value_size) * (heads // partial.heads))
    flat = gl.NVMMASharedLayout(0, 32, rank=1)
    offsets, shifts, deltas = (TensorDescriptor.from_array(x, [shape.queries], flat) for x in prepared.statistics[:3])

    def by_query(array: jax.Array, width: int) -> operands.Operand:
        return operands.describe(array, batch, heads, (shape.queries, width), inputs.query_length)

    def by_key(array: jax.Array, width: int) -> operands.Operand:
        return operands.describe(array, batch, partial.heads, (shape.keys, width), inputs.key_length)

    run = functools.partial(
        launch,
        hopper_attention_backward,
        target,
        blocks=min(problems * count, target.multiprocessors),
        query=by_query(inputs.query, shape.key_width),
        key=by_key(inputs.key, shape.key_width),
        value=by_key(inputs.value, shape.value_width),
        output_grad=by_query(output_grad, shape.value_width),
        statistics=prepared.statistics._replace(offsets=offsets, shifts=shifts, deltas=deltas),
        view=view,
        rule=rule,
        heads=partial.heads,
        is_self_tested=True,
    )
    written: dict[str, jax.Array] = {}
    for own in passes:
        control = written["schedule"].at[0].set(0) if written else prepared.control
        made = {"key_grad": own.makes_key, "value_grad": own.makes_value}
        unmade: dict[str, Any] = {name: None for name in made if not made[name]}
        written |= run(
            schedule=_schedule(control, problems, count, cohort, view),
            query_sums=prepared.zeros if own.makes_query else None,
            **unmade,
            outputs={name: like for name, like in partial.types().items() if made[name]},
            updates=("schedule", "query_sums") if own.makes_query else ("schedule",),
            TILES=own,
        )
    computed = partial.summed(written)
    if RUNNING_SUMS in wanted:
        computed[RUNNING_SUMS] = written["query_sums"].reshape(wanted[RUNNING_SUMS].shape)
    elif not options.reproducible:
        computed["query"] = launch(
            query_sums.hopper_attention_backward_finish,
            target,
            blocks=written["query_sums"].shape[0] // ROWS.value,
            sums=written["query_sums"],
            sizes=(length, heads, prepared.statistics.padded_length),
            scale=1.0 if options.fixed_scale is None else options.fixed_scale,
            outputs={"query_grad": results.query_grad_type(inputs, wanted)},
            SIZE=size,
        )["query_grad"]
    return computed
