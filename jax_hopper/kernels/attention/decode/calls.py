"""How the decode kernels are launched."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from triton import cdiv, next_power_of_2

from jax_hopper.kernels.attention import dense_mask, results, scoring
from jax_hopper.kernels.attention.decode import kernels, shares
from jax_hopper.kernels.attention.portable import operands
from jax_hopper.kernels.attention.portable.operands import Operand
from jax_hopper.kernels.attention.positions import per_position
from jax_hopper.kernels.attention.problem import Inputs, Options, Outputs, Saved, lengths
from jax_hopper.kernels.strided import strided
from jax_hopper.toolchain import launch
from jax_hopper.toolchain.target import Target


class Tiles(NamedTuple):
    """Tuned offline on an H100."""

    rows: int
    keys: int
    warps: int
    stages: int
    resident: int  # Blocks on each multiprocessor.


def _tiles(target: Target, query: Operand, key: Operand, value: Operand) -> Tiles:
    rows = min(max(16, int(next_power_of_2(query.length * key.head_repeats))), 64 if query.width.value <= 128 else 32)
    row_bytes = (key.width.value + value.width.value) * query.base.dtype.itemsize
    keys = 64 if row_bytes <= 512 else 32 if query.base.dtype.itemsize == 2 else 16
    return Tiles(rows, keys, 4, 3, 2)


def forward(target: Target, options: Options, inputs: Inputs) -> Outputs:
    batch, (length, heads, _), size = inputs.batch, inputs.query.shape[-3:], inputs.value.shape[-1]
    # The bounds take the place of the lengths.
    query, key, value = operands.describe_all(options, inputs._replace(query_length=None, key_length=None), batch)
    tiles, parts, rule = (
        _tiles(target, query, key, value),
        operands.parts(value),
        scoring.describe(options, inputs, batch),
    )
    bounds, keys = shares.bounds(options, inputs), lengths(options, inputs)[1]
    lanes = key.heads * cdiv(length * key.head_repeats, tiles.rows) * parts
    most_steps = bounds.sequences * (shares.TOLL.value + cdiv(keys, tiles.keys))
    if most_steps >= 2**30:
        raise ValueError(f"The decode kernel counts up to {2**30} blocks of keys, got {most_steps}. Split the batch.")
    gangs = max(1, min(tiles.resident * target.multiprocessors // lanes, most_steps))
    slots = (bounds.sequences + gangs, length, heads)
    segments = per_position(inputs.query_segments, length, batch), per_position(inputs.key_segments, keys, batch)
    partial = launch.launch(
        kernels.attention_decode,
        target,
        blocks=gangs * lanes,
        query=query,
        key=key,
        value=value,
        bounds=bounds,
        mask=None if inputs.mask is None else strided(dense_mask.readable(inputs.mask), batch),
        segments=None if inputs.query_segments is None else segments,
        rule=rule,
        lanes=(lanes,),
        outputs={
            "partial_sums": jax.ShapeDtypeStruct((*slots, size), jnp.float32),
            "partial_statistics": jax.ShapeDtypeStruct((*slots, 2), jnp.float32),
            "gang_ranges": jax.ShapeDtypeStruct((bounds.sequences, 2), jnp.int32),
        },
        warps=tiles.warps,
        stages=tiles.stages,
        ROWS=tiles.rows,
        KEYS=tiles.keys,
        PARTS=parts,
        IN_FLOAT16=_suits_float16(inputs) and operands.parts(key) == 1,
        PRECISION=operands.precision(options, inputs),
    )
    width = min(value.width.value, 128)
    per_query = jax.ShapeDtypeStruct((*batch, heads, length), jnp.float32)
    is_spread = gangs > 8 * bounds.sequences
    saved = launch.launch(
        kernels.attention_decode_merge,
        target,
        blocks=bounds.sequences * length * heads * cdiv(size, width),
        **partial,
        rule=rule,
        sizes=(length, heads, key.head_repeats),
        outputs={
            "output": jax.ShapeDtypeStruct((*batch, length, heads, size), inputs.query.dtype),
            "log_sums": per_query,
            "shifts": per_query,
        },
        warps=4 if is_spread else 1,
        SIZE=size,
        WIDTH=width,
        SLOTS=64 if is_spread else 8,
    )
    return results.outputs(options, inputs, Saved(**saved))


def _suits_float16(inputs: Inputs) -> bool:
    return inputs.query.dtype == jnp.bfloat16 and inputs.key.dtype.itemsize == inputs.value.dtype.itemsize == 1
