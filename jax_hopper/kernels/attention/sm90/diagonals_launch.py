"""The gradients of what a `score_mod` learns by distance, such as a relative bias or ALiBi's slopes."""

from typing import Any

import jax
import jax.numpy as jnp
from triton import cdiv

from jax_hopper.kernels.attention import block_mask, distances, results, score
from jax_hopper.kernels.attention.gradients import fixed_point
from jax_hopper.kernels.attention.preprocess import Statistics
from jax_hopper.kernels.attention.sm90 import heuristics, mod_vectors, operands, schedule, vectors
from jax_hopper.kernels.attention.sm90.diagonals import hopper_attention_diagonal_sums
from jax_hopper.kernels.attention.sm90.query_producer import Operands
from jax_hopper.kernels.attention.summaries import Summary
from jax_hopper.kernels.sm90.fragments import ROWS
from jax_hopper.spec.attention.params import BackwardSpec, Derivative, lengths
from jax_hopper.toolchain.launch import launch
from jax_hopper.toolchain.target import Target

# The queries stay in registers.
_MOST_SIZE = 128


def _taken(spec: BackwardSpec) -> dict[str, Derivative]:
    """The operands whose gradients follow from the sums along the diagonals."""
    (options, inputs), mod = spec[:2], spec.options.score_mod
    is_narrow = inputs.query.shape[-1] == inputs.value.shape[-1] <= _MOST_SIZE
    if mod is None or not (mod.positions and is_narrow and mod_vectors.takes_vectors(options, inputs)):
        return {}
    return {
        name: derivative
        for name, derivative in options.operand_derivatives.items()
        if name in spec.wanted and (derivative.entry or inputs.given()[name].shape[-1] == 1)
        if all(distances.is_by_distance(program, mod, inputs) for program in derivative if program)
    }


def gradients(spec: BackwardSpec, target: Target, summary: Summary, statistics: Statistics) -> dict[str, jax.Array]:
    """Of those operands that this kernel can serve."""
    if not (taken := _taken(spec)):
        return {}
    sums = _diagonal_sums(spec, target, summary, statistics)

    def gradient(name: str, derivative: Derivative) -> jax.Array:
        slopes = distances.vector(target, spec.options, spec.inputs, derivative.slope)
        # The slope may be NaN at a distance that is hidden.
        terms = jnp.where(sums == 0, 0, sums * slopes.astype(jnp.float32))
        if derivative.entry is None:
            return terms.sum(-1, keepdims=True)
        indices = distances.vector(target, spec.options, spec.inputs, derivative.entry)
        return fixed_point.scattered(target, terms, indices, spec.wanted[name].shape)

    return {name: gradient(name, derivative) for name, derivative in taken.items()}


def _diagonal_sums(spec: BackwardSpec, target: Target, summary: Summary, statistics: Statistics) -> jax.Array:
    """Laid out as a `distances.vector`."""
    batch_heads, (queries, keys) = (*spec.batch, statistics.heads), lengths(spec.options, spec.inputs)
    per_row = dict.fromkeys(("terms", "sizes"), jax.ShapeDtypeStruct((*batch_heads, queries), jnp.float32))
    rows = _launch(spec, target, summary, statistics, outputs=per_row, totals=None, entries=None, bounds=None)
    exact, errors = results.with_exact_deltas(spec, statistics, rows["terms"])
    shape = (*batch_heads, distances.entries(queries, keys))
    bounds = fixed_point.bounds_of(rows["sizes"] + jnp.abs(errors), shape)
    arguments = {"totals": fixed_point.zeros(shape), "entries": shape[-1], "bounds": bounds}
    totals = _launch(spec, target, summary, exact, outputs={}, terms=None, sizes=None, **arguments)["totals"]
    return fixed_point.as_floats(totals, bounds)


def _launch(
    spec: BackwardSpec, target: Target, summary: Summary, statistics: Statistics, **arguments: Any
) -> dict[str, jax.Array]:
    config, batch, heads = heuristics.diagonals(spec), spec.batch, statistics.heads
    options, inputs = mod_vectors.tabulated(target, spec.options, spec.inputs)
    (queries, keys), (by_query, by_key) = lengths(options, inputs), vectors.arrays(options, inputs, transposed=False)
    by_query |= {name: getattr(statistics, name).reshape(*batch, heads, -1) for name in ("offsets", "shifts", "deltas")}

    def described(rows: int, *arrays: jax.Array) -> tuple[operands.TmaOperand, ...]:
        return tuple(operands.tma_operand(x, batch, heads, (rows, config.key_width)) for x in arrays)

    loaded = Operands(
        described(ROWS.value, inputs.query, spec.cotangents.output_grad),
        described(config.block_n, inputs.key),
        described(config.block_n, inputs.value),
        vectors.describe(by_query, batch, heads, queries, ROWS.value),
        vectors.describe(by_key, batch, heads, keys, config.block_n),
    )
    mask = block_mask.for_tiles(
        target, summary, options, inputs, batch, (config.block_m, config.block_n), transposed=False
    )
    scheduled = schedule.for_queries(spec, target, batch, cdiv(queries, config.block_m), inputs[1:3])
    scheduled["updates"] += ("totals",) * (arguments["totals"] is not None)
    return launch(
        hopper_attention_diagonal_sums,
        target,
        operands=loaded,
        **vectors.without_lookups(options, inputs, mask, score.function_of(options, inputs, batch)),
        **scheduled,
        **arguments,
        CONFIG=config,
    )
