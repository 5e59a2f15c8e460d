"""What the Hopper kernels take, and how they are launched."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from triton import cdiv
from triton.experimental.gluon import language as gl

from jax_hopper.kernels.attention.hopper import tiles
from jax_hopper.kernels.attention.hopper.backward import attention_backward
from jax_hopper.kernels.attention.hopper.backward_passes import attention_backward_finish, attention_backward_prepare
from jax_hopper.kernels.attention.hopper.forward import attention_forward
from jax_hopper.kernels.attention.hopper.operands import describe
from jax_hopper.kernels.attention.problem import Cotangents, Inputs, Options, Outputs, Saved, Wanted
from jax_hopper.toolchain.launch import TensorDescriptor, launch
from jax_hopper.toolchain.target import Target

_ROWS = 64
_LOG2E = math.log2(math.e)
# Each half of the L2 cache keeps its own copy of what its multiprocessors read, and outputs pass through it too.
_L2_BUDGET = 12 << 20


def why_not_on(target: Target) -> str | None:
    return None if target.is_hopper else f"needs a Hopper GPU (sm_90a), and this one is {target.name}"


def why_not_for(options: Options, types: Mapping[str, Any]) -> str | None:
    query, value = types["query"], types["value"]
    if query.dtype not in (jnp.bfloat16, jnp.float16):
        return f"takes bfloat16 and float16, got {query.dtype}"
    if query.shape[-1] not in (64, 128, 256) or value.shape[-1] != query.shape[-1]:
        return f"takes one head size of 64, 128 or 256, got {query.shape[-1]} and {value.shape[-1]}"
    if extra := [name for name in Inputs._fields[3:] if name in types]:
        return f"does not take {extra[0]}"
    if options.softcap is not None or options.reproducible or not 1e-30 < (options.fixed_scale or 0) < 1e30:
        return "does not take softcap, reproducible, or a scale that is not positive"
    return None


def _band(options: Options, queries: int, keys: int) -> tuple[int, int, int, int]:
    behind = queries if options.behind is None else max(-keys, min(options.behind, queries))
    ahead = keys if options.ahead is None else max(-queries, min(options.ahead, keys))
    return queries, keys, behind, ahead


def forward(target: Target, options: Options, inputs: Inputs) -> Outputs:
    query, key, value, batch, scale = inputs.query, inputs.key, inputs.value, inputs.batch, options.fixed_scale
    length, heads, size = query.shape[-3:]
    key_length, key_heads = key.shape[-3:-1]
    band = _band(options, length, key_length)
    even = options.behind is None and options.ahead is None
    shape = tiles.forward(size, length, key_length if even else min(key_length // 2, band[2] + band[3]))
    problems, count = math.prod(batch) * heads, cdiv(length, shape.queries)
    cohort = 1 if even else max(1, _L2_BUDGET // (4 * key_length * size)) * (heads // key_heads)
    per_query = jax.ShapeDtypeStruct((*batch, heads, length), jnp.float32)
    output = jax.lax.empty((*batch, length, heads, size), query.dtype)
    results = launch(
        attention_forward,
        target,
        blocks=min(problems * count, target.multiprocessors),
        query=describe(query, batch, heads, _ROWS),
        key=describe(key, batch, heads, shape.keys),
        value=describe(value, batch, heads, shape.keys),
        output=describe(output, batch, heads, _ROWS, min(size, 128))[0],
        band=band,
        scale=(scale * _LOG2E,),
        schedule=(jnp.zeros(1, jnp.int32), problems, count, min(cohort, problems)),
        outputs={"log_sums": per_query, "shifts": per_query},
        updates=("output", "schedule"),
        TILES=shape,
    )
    residual = (results["log_sums"] + results["shifts"] * scale).swapaxes(-1, -2)
    return Outputs(results["output"], residual, results["log_sums"], results["shifts"])


def backward(
    target: Target, options: Options, inputs: Inputs, saved: Saved, cotangents: Cotangents, wanted: Wanted
) -> dict[str, jax.Array]:
    query, key, value, scale = inputs.query, inputs.key, inputs.value, options.fixed_scale
    batch = wanted["query"].shape[:-3]
    length, heads, size = query.shape[-3:]
    key_length, key_heads = key.shape[-3:-1]

    def whole(array: jax.Array) -> jax.Array:
        return jnp.broadcast_to(array, batch + array.shape[len(batch) :])

    shape = tiles.backward(size)
    padded_length = cdiv(length, shape.queries) * shape.queries
    places = math.prod(batch) * heads * padded_length
    sizes = (length, heads, padded_length)
    per_query = jax.ShapeDtypeStruct((places,), jnp.float32)
    residual_grad = () if cotangents.residual is None else (cotangents.residual.swapaxes(-1, -2),)
    sums = jax.ShapeDtypeStruct((places, size), jnp.float32)
    prepared = launch(
        attention_backward_prepare,
        target,
        blocks=places // _ROWS,
        output=whole(saved.output),
        output_grad=whole(cotangents.output),
        saved=tuple(map(whole, (saved.log_sums, saved.shifts, *residual_grad))),
        sizes=sizes,
        control=jnp.zeros(2, jnp.int32),
        outputs={"offsets": per_query, "shifts": per_query, "deltas": per_query, "query_sums": sums},
        updates=("control",),
        SIZE=size,
    )
    problems, count = math.prod(batch) * key_heads, cdiv(key_length, shape.keys)
    even = options.behind is None and options.ahead is None
    cohort = 1 if even else max(1, _L2_BUDGET // (8 * length * size * (heads // key_heads)))
    flat = gl.NVMMASharedLayout(0, 32, rank=1)
    statistics = (prepared[name] for name in ("offsets", "shifts", "deltas"))
    like_key = jax.ShapeDtypeStruct((*batch, *key.shape[-3:]), key.dtype)
    results = launch(
        attention_backward,
        target,
        blocks=min(problems * count, target.multiprocessors),
        query=describe(query, batch, heads, shape.queries),
        key=describe(key, batch, key_heads, shape.keys),
        value=describe(value, batch, key_heads, shape.keys),
        output_grad=describe(cotangents.output, batch, heads, shape.queries),
        statistics=tuple(TensorDescriptor.from_array(x, [shape.queries], flat) for x in statistics),
        band=_band(options, length, key_length),
        scales=(scale * _LOG2E, scale),
        schedule=(prepared["control"], problems, count, min(cohort, problems)),
        heads=(key_heads,),
        query_sums=prepared["query_sums"],
        outputs={"key_grad": like_key, "value_grad": like_key},
        updates=("query_sums", "schedule"),
        TILES=shape,
    )
    finished = launch(
        attention_backward_finish,
        target,
        blocks=places // _ROWS,
        query_sums=results["query_sums"],
        sizes=sizes,
        scale=(scale,),
        outputs={"query_grad": wanted["query"]},
        SIZE=size,
    )
    return {"query": finished["query_grad"], "key": results["key_grad"], "value": results["value_grad"]}
