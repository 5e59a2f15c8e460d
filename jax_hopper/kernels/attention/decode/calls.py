"""How the decode kernels are launched."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import triton.language as tl
from triton import cdiv

from jax_hopper.kernels.attention import dense_mask, padding, results, scoring
from jax_hopper.kernels.attention.decode import kernels, shares, tiles
from jax_hopper.kernels.attention.portable import operands
from jax_hopper.kernels.attention.positions import per_position
from jax_hopper.kernels.attention.problem import Inputs, Options, Outputs, Saved, lengths, with_mask_checked
from jax_hopper.kernels.strided import strided
from jax_hopper.toolchain import launch
from jax_hopper.toolchain.target import Target


def _call(target: Target, options: Options, inputs: Inputs) -> tuple[kernels.Call, tiles.Tiles]:
    batch, (queries, keys) = inputs.batch, lengths(options, inputs)
    # The bounds keep out the padding before the first live key and after the last.
    live = padding.live_keys(target, options, inputs) if padding.may_have_gaps(options, inputs) else None
    query, key, value = operands.describe_all(options, inputs, batch, (None, None, live))
    score_bytes = sum(min(x.dtype.itemsize, 4) for x in (inputs.bias, inputs.mask) if x is not None)
    shape = tiles.choose(target, key, value, query, math.prod(batch) * keys, score_bytes)
    mask = None if inputs.mask is None else strided(dense_mask.readable(inputs.mask), batch)
    query_ids, key_ids = (
        per_position(inputs.query_segments, queries, batch),
        per_position(inputs.key_segments, keys, batch),
    )
    segments = None if query_ids is None or key_ids is None else (query_ids, key_ids)
    is_float8 = inputs.key.dtype.itemsize == inputs.value.dtype.itemsize == 1
    in_float16 = is_float8 and inputs.query.dtype == jnp.bfloat16 and operands.parts(key) == 1
    constants = shape.rows, shape.keys, operands.parts(value), in_float16, operands.precision(options, inputs)
    bounds, rule = shares.bounds(options, inputs), scoring.describe(options, inputs, batch)
    return kernels.Call(query, key, value, bounds, mask, segments, rule, *map(tl.constexpr, constants)), shape


def _with_strides(sinks: jax.Array, batch: tuple[int, ...]) -> tuple[jax.Array, int, int]:
    """The divisions with which a `Strided` finds its sequence would show in so short a kernel as the merge."""
    heads, is_shared = sinks.shape[-1], math.prod(sinks.shape[:-1]) == 1
    return sinks if is_shared else jnp.broadcast_to(sinks, (*batch, heads)), heads * (not is_shared), int(heads > 1)


def forward(target: Target, options: Options, inputs: Inputs) -> Outputs:
    inputs = with_mask_checked(inputs)
    (call, shape), batch, (length, heads, _) = _call(target, options, inputs), inputs.batch, inputs.query.shape[-3:]
    sequences, steps = call.bounds.sequences, cdiv(lengths(options, inputs)[1], shape.keys)
    lanes = call.key.heads * cdiv(length * call.key.head_repeats, shape.rows) * call.parts.value
    gangs = max(1, min(shape.resident * target.multiprocessors // lanes, sequences * steps))
    # One sequence needs no balancing, and among very many the GPU's own scheduler sees to it.
    counted = None if sequences == 1 else next((count for count in (32, 256, 1024) if sequences <= count), None)
    gangs_each = cdiv(gangs, sequences)
    gangs = gangs if counted else sequences * gangs_each
    slots, size = (sequences + gangs if counted else gangs, length, heads), inputs.value.shape[-1]
    types = {
        "partial_sums": jax.ShapeDtypeStruct((*slots, size), jnp.float32),
        "partial_statistics": jax.ShapeDtypeStruct((*slots, 2), jnp.float32),
    }
    unbalanced: dict[str, Any] = {} if counted else {"slot_ranges": None}
    partial: dict[str, Any] = launch.launch(
        kernels.attention_decode,
        target,
        blocks=gangs * lanes,
        call=call,
        grid_sizes=(gangs, lanes, gangs_each),
        **unbalanced,
        outputs=types | ({"slot_ranges": jax.ShapeDtypeStruct((sequences, 2), jnp.int32)} if counted else {}),
        warps=shape.warps,
        # A pipeline takes time to start, and has nothing to overlap in a single step.
        stages=shape.stages if sequences * steps > gangs else 1,
        SEQUENCES=counted,
    )
    at_once, width = tiles.for_merge(gangs_each, size)
    per_query = jax.ShapeDtypeStruct((*batch, heads, length), jnp.float32)
    output = jax.ShapeDtypeStruct((*batch, length, heads, size), inputs.query.dtype)
    saved = launch.launch(
        kernels.attention_decode_merge,
        target,
        blocks=sequences * length * heads * cdiv(size, width),
        **(unbalanced | partial),
        rule=call.rule._replace(sinks=None),
        sinks=None if call.rule.sinks is None else _with_strides(call.rule.sinks.base[..., 0, 0], batch),
        sizes=(length, heads, call.key.head_repeats, gangs_each),
        outputs={"output": output, "log_sums": per_query, "shifts": per_query},
        warps=1,
        SIZE=size,
        WIDTH=width,
        SLOTS=at_once,
    )
    return results.outputs(options, inputs, Saved(**saved))
