"""Restates a forward pass that has too few tiles to fill the GPU, or tiles that are mostly empty, as one that has not.

Packing makes the heads of a GQA group into further queries of one head. Splitting adds a batch axis, along which each
query sees only a part of its keys. The kernel knows of neither, and XLA merges what it gives.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from triton import cdiv

from jax_hopper.kernels.attention import block_sparsity
from jax_hopper.kernels.attention.sm90 import schedule
from jax_hopper.kernels.attention.sm90.config import ForwardConfig
from jax_hopper.spec.attention import merge, params
from jax_hopper.spec.attention.params import ForwardSpec, Inputs, Options, Saved, axes_of
from jax_hopper.toolchain.target import Target

_MOST_SPLITS = 32
# In steps of the kernel: starting a tile, starting XLA's passes, and such a pass over one tile.
_TILE_COST, _LAUNCH_COST, _PASS_COST = 2, 10, 0.03


def _key_heads(inputs: Inputs) -> int:
    return max(inputs.key.shape[-2], inputs.value.shape[-2])


def fastest(spec: ForwardSpec, target: Target, config: ForwardConfig) -> ForwardConfig:
    inputs, steps = spec.inputs, cdiv(max(schedule.typical_span(spec), 1), config.block_n)
    length, heads = inputs.query.shape[-3:-1]

    def cost(candidate: ForwardConfig) -> float:
        own_heads, splits = _key_heads(inputs) if candidate.packs_gqa else heads, candidate.splits
        tiles = math.prod(inputs.batch) * own_heads * cdiv(length * heads // own_heads, config.block_m)
        if splits > 1 and tiles >= 2 * target.multiprocessors:
            return math.inf
        passes = _LAUNCH_COST + _PASS_COST * tiles * (splits + candidate.packs_gqa) * (1 + spec.with_remainder)
        waves = cdiv(tiles * splits, target.multiprocessors)
        return waves * (cdiv(steps, splits) + _TILE_COST) + passes * (candidate != config)

    # A bias would be repeated for every packed row.
    packings = (False, True) if inputs.bias is None and length < 2 * config.block_m else (False,)
    counts = range(1, _MOST_SPLITS + 1)
    return min((dataclasses.replace(config, packs_gqa=x, splits=count) for x in packings for count in counts), key=cost)


def restated(options: Options, inputs: Inputs, config: ForwardConfig) -> tuple[Options, Inputs]:
    """The splits are the last batch axis. Sinks are left for `merged`."""
    start, stop = (x[..., None, :] for x in block_sparsity.key_ranges(options, inputs))
    first = start // config.block_n
    blocks = jnp.maximum(-(-stop // config.block_n) - first, 0)
    cuts = (first + blocks * jnp.arange(config.splits + 1, dtype=jnp.int32)[:, None] // config.splits) * config.block_n
    kept = inputs._replace(query_length=None, key_length=None, sinks=None).given()
    arrays = {name: jnp.expand_dims(x, len(inputs.batch)) for name, x in kept.items()}
    arrays |= {"key_start": jnp.maximum(start, cuts[..., :-1, :]), "key_stop": jnp.minimum(stop, cuts[..., 1:, :])}
    if config.packs_gqa:
        arrays |= {name: _packed(inputs, name, x) for name, x in arrays.items() if "queries" in axes_of(name)}
    return dataclasses.replace(options, window_left=None, window_right=None), Inputs.of(arrays)


def _packed(inputs: Inputs, name: str, array: jax.Array) -> jax.Array:
    (length, heads), key_heads, axes = inputs.query.shape[-3:-1], _key_heads(inputs), axes_of(name)
    if "heads" not in axes:
        return _packed(inputs, "query_noise", array[..., None, :])[..., 0, :]
    places = [axes.index(axis) - len(axes) for axis in ("heads", "queries")]
    *others, own_heads, own_length = (moved := jnp.moveaxis(array, places, (-2, -1))).shape
    if own_heads == own_length == 1:
        return array
    grouped = moved.reshape(*others, min(own_heads, key_heads), -1, own_length)
    rows = jnp.broadcast_to(grouped, (*grouped.shape[:-2], heads // key_heads, length))
    return jnp.moveaxis(jax.lax.collapse(rows, rows.ndim - 2), (-2, -1), places)


def merged(spec: ForwardSpec, written: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """The call's own results, from those of the `restated` one."""
    inputs, unit = spec.inputs, params.unit(spec.options, spec.inputs)
    (length, heads), axis = inputs.query.shape[-3:-1], len(inputs.batch)

    def unpacked(name: str, array: jax.Array) -> jax.Array:
        if axes_of(name)[0] == "heads":
            return array.reshape(*array.shape[:-2], heads, length)
        *batch, _, own_heads, size = array.shape
        return jnp.moveaxis(array.reshape(*batch, -1, length, own_heads, size), -4, -2).reshape(
            *batch, length, heads, size
        )

    splits = {name: jnp.unstack(unpacked(name, x), axis=axis) for name, x in written.items()}
    parts = [Saved(**dict(zip(splits, arrays, strict=True))) for arrays in zip(*splits.values(), strict=True)]
    if inputs.sinks is not None:
        zeros = jax.tree.map(jnp.zeros_like, parts[0])
        parts.append(zeros._replace(shifts=zeros.shifts + inputs.sinks.astype(jnp.float32)[..., None] / unit))
    mean, log_sums, shifts, _ = merge.merged(unit, parts)
    output, remainder = params.split(mean, inputs.query.dtype)
    return {"output": output, "log_sums": log_sums, "shifts": shifts} | (
        {"remainder": remainder} if spec.with_remainder else {}
    )
