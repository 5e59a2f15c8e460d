"""Turns the public arguments, group by group, into the fields of `Inputs` and `Options`."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_hopper.ops import checks, dispatch
from jax_hopper.ops.attention import masks, mods, scaled, window
from jax_hopper.ops.attention.sizes import Sizes
from jax_hopper.ops.transforms.meshes import typed
from jax_hopper.spec import precision
from jax_hopper.spec.attention.params import MOST_SHORT_KEYS, Inputs, Options, computed_type, is_decoding, lengths
from jax_hopper.spec.precision import wide_type

type Fields = dict[str, Any]

DTYPES = tuple(np.dtype(dtype) for dtype in (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64))


def checked(
    function: str, given: SimpleNamespace, positions: Callable[[int], jax.Array] | None = None, devices: int = 1
) -> tuple[Options, Inputs]:
    """`given` has every argument of `attention`, for a sequence of which each of `devices` holds a slice.

    `positions` places so many queries in the whole of it, if they are not simply the first.
    """
    request = dispatch.request(function, given.implementation)
    fields, sizes = operands(given.query, given.key, given.value, given.dtype)
    sides = given.is_causal, given.local_window_size
    fields |= window.fields(sizes, positions, *sides, given.query_offset, given.key_ranges)
    fields |= padding(sizes, given.query_seq_lengths, given.key_value_seq_lengths, given.segment_ids, given.mask)
    dtype = computed_type(fields["query"])
    fields |= scores(sizes, dtype, given.scale, given.softcap, given.bias, given.sinks)
    varying = typed.varying([field for field in fields.values() if isinstance(field, jax.Array)])
    fields |= dropout(
        sizes, varying, given.dropout_rng, given.dropout_rate, given.broadcast_dropout, given.deterministic
    )
    fields |= mods.fields(
        sizes, fields, positions, given.query_offset, score_mod=given.score_mod, mask_mod=given.mask_mod
    )
    fields["with_max_logits"] = checks.flag("return_max_logits", given.return_max_logits)
    fields["precision"] = precision.settled(given.precision, dtype)
    fields |= {"reproducible": checks.flag("reproducible", given.reproducible), "request": request}
    options, inputs = separated(fields)
    if given.query_offset is None:
        window.refuse_unplaced_query(devices * sizes.queries, devices * sizes.keys, *sides, options.mods)
    return options, inputs


def separated(fields: Fields) -> tuple[Options, Inputs]:
    arrays = {name: field for name, field in fields.items() if name in Inputs._fields}
    return Options(**{name: field for name, field in fields.items() if name not in arrays}), Inputs(**arrays)


def operands(query: Any, key: Any, value: Any, dtype: Any) -> tuple[Fields, Sizes]:
    given = {"query": query, "key": key, "value": value}
    arrays = {name: scaled.checked(name, array) for name, array in given.items()}
    shapes = ", ".join(f"{name} {array.values.shape}" for name, array in arrays.items())
    for name in ("key", "value"):
        arrays[name] = _batched_like(arrays["query"].values, arrays[name])
    q, k, v = (array.values.shape for array in arrays.values())
    if len(q) < 3 or len(k) != len(q) or k[:-3] != q[:-3] or k[-1] != q[-1] or v[:-1] != k[:-1]:
        raise ValueError(
            f"Expected query [*batch, T, N, D], key [*batch, S, K, D] and value [*batch, S, K, Dv], got {shapes}."
        )
    check_heads(q, k, shapes)
    common = scaled.common_type(*arrays.values()) if dtype is None else jax.dtypes.canonicalize_dtype(dtype)
    if common not in DTYPES:
        source = "query, key and value" if dtype is None else "dtype"
        raise TypeError(f"{source} must be one of {', '.join(map(str, DTYPES))}, got {common}.")
    if dtype is not None or not scaled.are_float8(*arrays.values()):
        # A cache stays narrow, for the kernels that read it so.
        arrays |= {name: scaled.widened(x, common) for name, x in arrays.items() if name == "query" or not x.is_narrow}
    return scaled.fields(**arrays), Sizes(q[:-3], q[-2], q[-3], k[-3], q[-1])


def with_narrow_cache(options: Options, inputs: Inputs, key: Any, value: Any) -> Inputs:
    """Undoes the widening of a 16-bit cache beside a float32 query, since the decode kernel widens as it reads."""
    queries, keys = lengths(options, inputs)
    is_decoded = is_decoding(queries, keys) and keys > MOST_SHORT_KEYS and not options.with_max_logits
    if inputs.query.dtype != jnp.float32 or not is_decoded:
        return inputs
    given = {"key": key, "value": value}
    given = {name: _batched_like(inputs.query, scaled.checked(name, x)).values for name, x in given.items()}
    return inputs.updated({name: x for name, x in given.items() if x.dtype in (jnp.bfloat16, jnp.float16)})


def _batched_like(query: jax.Array, operand: scaled.Scaled) -> scaled.Scaled:
    """To `jax.nn`, an array with no batch axis is a batch of one."""
    batch = operand.values.shape[:-3]
    if {query.ndim, operand.values.ndim} == {3, 4} and query.shape[:-3] + batch == (1,):
        return jax.tree.map(lambda x: x.reshape(query.shape[:-3] + x.shape[len(batch) :]), operand)
    return operand


def check_heads(query: tuple[int, ...], key: tuple[int, ...], shapes: str) -> None:
    if query[-2] % key[-2] if key[-2] else query[-2]:
        raise ValueError(
            f"The {query[-2]} heads of query must be a multiple of the {key[-2]} heads of key, got {shapes}."
        )
    if query[-1] == 0:
        raise ValueError(f"The head size of query and key must be at least 1, got {shapes}.")


def padding(sizes: Sizes, query_lengths: Any, key_lengths: Any, segment_ids: Any, mask: Any) -> Fields:
    fields = {}
    for field, name, given in (
        ("query_length", "query_seq_lengths", query_lengths),
        ("key_length", "key_value_seq_lengths", key_lengths),
    ):
        if given is not None:
            fields[field] = sizes.shaped(name, checks.positions(name, given))
    if segment_ids is not None:
        is_pair = isinstance(segment_ids, tuple | list) and all(np.ndim(ids) > len(sizes.batch) for ids in segment_ids)
        if not is_pair and sizes.queries != sizes.keys:
            raise ValueError(
                f"segment_ids must be a pair (for queries, for keys) when T and S differ, got one array for "
                f"T={sizes.queries} and S={sizes.keys}."
            )
        both = checks.pair("segment_ids", segment_ids, "(for queries, for keys)") if is_pair else [segment_ids] * 2
        for field, axis, ids in zip(
            ("query_segments", "key_segments"), "TS", checks.ids("segment_ids", *both), strict=True
        ):
            fields[field] = sizes.shaped("segment_ids", ids, axis)
    if mask is not None:
        fields["mask"] = sizes.broadcastable("mask", masks.checked(mask), "NTS")
    return fields


def with_int32_ids(inputs: Inputs) -> Inputs:
    """Wider ids are replaced by their rank in their sequence, since a cast would merge some and turn others to padding.

    Ranks compare only within one call, so a ring takes them afresh in each step.
    """
    if inputs.query_segments is None or inputs.key_segments is None:
        return inputs
    ids = [inputs.query_segments, inputs.key_segments]
    if not all(np.can_cast(x.dtype, np.int32) for x in ids):
        both = jnp.concatenate([x.astype(jax.dtypes.canonicalize_dtype(np.uint64)) for x in ids], -1)
        places = jnp.zeros_like(both, jnp.int32) + jax.lax.broadcasted_iota(jnp.int32, both.shape, both.ndim - 1)
        ordered, places = jax.lax.sort_key_val(both, places)
        ranks = jnp.cumsum(ordered != jnp.roll(ordered, 1, -1), -1, jnp.int32)
        ranks_of_each = jnp.split(jax.lax.sort_key_val(places, ranks)[1], [ids[0].shape[-1]], -1)
        ids = [jnp.where(x < 0, -1, own) for x, own in zip(ids, ranks_of_each, strict=True)]
    return inputs._replace(query_segments=ids[0].astype(jnp.int32), key_segments=ids[1].astype(jnp.int32))


def scores(sizes: Sizes, dtype: np.dtype, scale: Any, softcap: Any, bias: Any, sinks: Any) -> Fields:
    fields: Fields = {"fixed_scale": None, "softcap": None}
    if scale is None or checks.is_static(scale):
        fields["fixed_scale"] = sizes.size**-0.5 if scale is None else checks.number("scale", scale)
    else:
        traced = checks.reals("scale", scale)
        traced = traced.astype(traced.dtype if traced.dtype == np.float64 else jnp.float32)
        fields["scale"] = sizes.shared(checks.single("scale", traced))
    if softcap is not None:
        fields["softcap"] = checks.number("softcap", softcap)
        if fields["softcap"] <= 0:
            raise ValueError(f"softcap must be positive, got {softcap}. None turns it off.")
    if bias is not None:
        fields["bias"] = sizes.broadcastable("bias", checks.logits("bias", bias, wide_type(dtype)), "NTS")
    if sinks is not None:
        logits = checks.logits("sinks", sinks, wide_type(dtype))
        fields["sinks"] = sizes.shared(checks.shaped("sinks", logits, (sizes.heads,), "[N]"))
    return fields


def dropout(sizes: Sizes, varying: frozenset[Any], rng: Any, rate: Any, broadcast: Any, deterministic: Any) -> Fields:
    """`varying` are the manual axes along which devices hold different arrays."""
    rate = checks.number("dropout_rate", rate)
    if not 0 <= rate <= 1:
        raise ValueError(f"dropout_rate must lie between 0 and 1, got {rate}.")
    if rate == 0 or checks.flag("deterministic", deterministic):
        return {"dropout_rate": 0.0}
    if rng is None:
        raise ValueError(f"dropout_rate={rate} needs a dropout_rng, or deterministic=True.")
    for_queries, for_keys = jax.random.split(checks.prng_key("dropout_rng", rng))
    patterns = (1,) * (len(sizes.batch) + 1)
    if not checks.flag("broadcast_dropout", broadcast):
        patterns = (*sizes.batch, sizes.heads)
        # Inside `shard_map`, one key would give every shard of the batch or the heads the same patterns.
        if axes := tuple(sorted(varying - typed.varying(for_queries))):
            for_queries = jax.random.fold_in(for_queries, jax.lax.axis_index(axes))
    return {
        "dropout_rate": rate,
        "query_noise": jax.random.bits(for_queries, (*patterns, sizes.queries), jnp.uint32) | 1,
        "key_noise": sizes.shared(jax.random.bits(for_keys, (sizes.keys,), jnp.uint32) | 1),
    }
