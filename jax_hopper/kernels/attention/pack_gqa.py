"""Makes the heads of a GQA group into further queries of one head, so that few queries still fill a tile.

Row `position * members + member` of a key head is that query of that member of its group.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp
from triton import cdiv

from jax_hopper.kernels.attention import dense_mask, pointers
from jax_hopper.kernels.backend import Backend
from jax_hopper.spec.attention import query_blocks
from jax_hopper.spec.attention.params import ForwardSpec, Inputs, Options, Spec, TangentSpec, axes_of, lengths
from jax_hopper.toolchain.target import Target

# Transposing a row of every operand takes about as long as attending over so many keys.
_KEYS_FOR_A_TRANSPOSE = 256
# Up to so many keys, a call is bound by memory.
_SHORT = 128


def group_size(inputs: Inputs) -> int:
    return inputs.query.shape[-2] // max(inputs.key.shape[-2], inputs.value.shape[-2])


def has_sinks_by_head(inputs: Inputs) -> bool:
    return inputs.sinks is not None and inputs.sinks.shape[-1] > 1


def packed(options: Options, inputs: Inputs, members: int) -> tuple[Options, Inputs]:
    """Of a call whose heads share any sink. Any `members` beyond a group's own repeat its last."""
    if inputs.mask is not None and inputs.mask.itemsize > 1:
        inputs = inputs._replace(mask=dense_mask.in_bytes(inputs.mask))
    options, placed = query_blocks.without_positions(options, inputs)
    return options, Inputs.of(_each_packed(inputs, placed.given(), members))


def can_pack(spec: Spec) -> bool:
    """A bias, a mask or an operand of a function is repeated for every packed row. Only a small mask is worth that."""
    query, key, value = spec.inputs[:3]
    if spec.inputs.bias is not None or spec.options.mods:
        return False
    if (mask := spec.inputs.mask) is None or mask.shape[-3:-1] == (1, 1):
        return True
    rows = query.shape[-3] * max(mask.shape[-3], group_size(spec.inputs))
    return rows <= 2 * query.itemsize * sum(x.shape[-2] * x.shape[-1] for x in (key, value))


def pays(spec: Spec, _: Target) -> bool:
    """It reads only what all the passes of a call have alike, since their scores must agree to the bit."""
    (options, inputs), group = spec[:2], group_size(spec.inputs)
    if not can_pack(spec) or has_sinks_by_head(inputs) or options.is_part:
        return False
    (length, keys), tile = lengths(options, inputs), 128 if inputs.query.itemsize == 4 or pointers.is_wide(spec) else 64
    before, after = group * cdiv(length, tile), cdiv(group * length, tile)
    # With one key head, nothing moves in memory.
    is_free = group == inputs.query.shape[-2]
    spared = (before - after) * tile * keys * (keys > _SHORT)
    return 4 * after <= 3 * before and (is_free or spared >= _KEYS_FOR_A_TRANSPOSE * group * length)


def around[S: Spec](backend: Backend[S, Any], when: Callable[[S, Target], bool] = pays) -> Backend[S, Any]:
    """For kernels that know nothing of it: XLA packs their operands and unpacks their results."""
    on_packed = backend.after(lambda spec, target: _packed_spec(spec) if when(spec, target) else spec)

    def run(spec: S, target: Target, config: Any) -> Mapping[str, jax.Array]:
        results = on_packed.run(spec, target, config)
        return {name: _unpacked(spec.inputs, name, x) for name, x in results.items()} if when(spec, target) else results

    return dataclasses.replace(on_packed, run=run, why_not=backend.why_not)


def _packed_spec[S: Spec](spec: S) -> S:
    inputs, group = spec.inputs, group_size(spec.inputs)

    def each(arrays: Mapping[str, Any]) -> dict[str, Any]:
        return _each_packed(inputs, arrays, group)

    options, own = packed(spec.options, inputs, group)
    fields: dict[str, Any] = {"options": options, "inputs": own, "wanted": jax.eval_shape(each, spec.wanted)}
    if not isinstance(spec, ForwardSpec):
        fields["saved"] = spec.saved._replace(**each(spec.saved._asdict()))
        if isinstance(spec, TangentSpec):
            fields["tangents"] = each(spec.tangents)
        else:
            fields["cotangents"] = spec.cotangents._replace(**each(spec.cotangents._asdict()))
    return cast(S, spec._replace(**fields))


def _axes(name: str) -> tuple[str, ...]:
    return axes_of(name.removesuffix("_tangent"))


def _each_packed(inputs: Inputs, arrays: Mapping[str, Any], members: int) -> dict[str, Any]:
    by_query = {name: x for name, x in arrays.items() if x is not None and "queries" in _axes(name)}
    return {**arrays, **{name: _packed(inputs, _axes(name), x, members) for name, x in by_query.items()}}


def _places(axes: tuple[str, ...], array: jax.Array) -> list[int]:
    return [array.ndim - len(axes) + axes.index(axis) for axis in ("heads", "queries")]


def _split(array: jax.Array, axis: int, inner: int) -> jax.Array:
    return array.reshape(*array.shape[:axis], -1, inner, *array.shape[axis + 1 :])


def _packed(inputs: Inputs, axes: tuple[str, ...], array: jax.Array, members: int) -> jax.Array:
    if "heads" not in axes:
        return _packed(inputs, ("heads", *axes), array[..., None, :], members)[..., 0, :]
    heads, queries = _places(axes, array)
    if array.shape[heads] == array.shape[queries] == 1:
        return array
    grouped = jnp.moveaxis(_split(array, heads, min(array.shape[heads], group_size(inputs))), heads + 1, queries + 1)
    widths = [(0, 0)] * grouped.ndim
    widths[queries + 1] = (0, members - grouped.shape[queries + 1]) if grouped.shape[queries + 1] > 1 else (0, 0)
    shape = (*grouped.shape[:queries], inputs.query.shape[-3], members, *grouped.shape[queries + 2 :])
    return jax.lax.collapse(jnp.broadcast_to(jnp.pad(grouped, widths, "edge"), shape), queries, queries + 2)


def _unpacked(inputs: Inputs, name: str, result: jax.Array) -> jax.Array:
    """`inputs` are as they were before packing."""
    if "queries" not in _axes(name):
        return result
    heads, queries = _places(_axes(name), result)
    return jax.lax.collapse(
        jnp.moveaxis(_split(result, queries, group_size(inputs)), queries + 1, heads + 1), heads, heads + 2
    )
