"""Calls that between them build every compile-time branch of every kernel, as `test_branches.py` checks.

They use the public API alone, so that `compare.py` can lower them with the package of any commit.
"""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

import jax_hopper

BF16, F16, F32, I32, E4M3 = jnp.bfloat16, jnp.float16, jnp.float32, jnp.int32, jnp.float8_e4m3fn

_LINEAR = ((1,), (0,)), ((), ())


class Variant(NamedTuple):
    function: Callable
    arrays: dict
    architecture: str = "sm_90a"

    def lower(self):
        """`JAX_HOPPER_TARGET` must name its architecture. The function is new each time, so that JAX reuses nothing."""
        return jax.jit(lambda arrays: self.function(arrays)).trace(self.arrays).lower(lowering_platforms=("cuda",))


def like(*shape, dtype=BF16):
    return jax.ShapeDtypeStruct(shape, dtype)


def _variant(op, wrt=(), architecture="sm_90a", **arguments):
    """Arguments that hold shapes are traced. `wrt` names those that are differentiated."""
    arrays = {name: x for name, x in arguments.items() if any(hasattr(y, "shape") for y in jax.tree.leaves(x))}

    def function(arrays):
        def call(primals):
            return op(**arguments | arrays | primals)

        if not wrt:
            return call({})
        results, pullback = jax.vjp(call, {name: arrays[name] for name in wrt})
        return results, pullback(results)

    return Variant(function, arrays, architecture)


QKV = ("query", "key", "value")


def attention(B=2, T=512, S=None, N=4, K=2, D=128, Dv=None, dtype=BF16, wrt=QKV, op=jax_hopper.attention, **options):
    shapes = (B, T, N, D), (B, S or T, K, D), (B, S or T, K, Dv or D)
    return _variant(op, wrt, **{name: like(*x, dtype=dtype) for name, x in zip(QKV, shapes, strict=True)}, **options)


def decode(T=1, S=4096, **options):
    return attention(T=T, S=S, wrt=(), **options)


def paged(B=2, T=1, page_size=16, dtype=BF16, D=128, op=jax_hopper.paged_attention, **options):
    pool = like(64, page_size, 2, D, dtype=dtype)
    tables = {"page_table": like(B, 32, dtype=I32), "lengths": like(B, dtype=I32)}
    query = like(B, T, 4, D)
    return _variant(op, query=query, key_pages=pool, value_pages=pool, **tables, **options)


def ragged_pages(dtype=BF16, D=128, **options):
    pools = dict.fromkeys(("key_pages", "value_pages"), like(64, 16, 2, D, dtype=dtype))
    tables = {"page_table": like(2, 32, dtype=I32), **dict.fromkeys(("lengths", "query_lengths"), like(2, dtype=I32))}
    return _variant(jax_hopper.ragged_paged_attention, query=like(256, 4, D, dtype=dtype), **pools, **tables, **options)


def latent(B=2, N=128, D=576, **options):
    pools = {"key_pages": like(64, 64, 1, D), "value_pages": None}
    tables = {"page_table": like(B, 32, dtype=I32), "lengths": like(B, dtype=I32)}
    return _variant(jax_hopper.paged_attention, query=like(B, 1, N, D), **pools, **tables, **options)


def matmul(M, K, N, dtype=BF16, **options):
    b = like(N, K, dtype=dtype) if options.get("transpose_b") else like(K, N, dtype=dtype)
    return _variant(jax_hopper.matmul, a=like(M, K, dtype=dtype), b=b, **options)


def narrow(M, dtype, blocks=None, scales=BF16, zero_points=None, inputs=BF16, **options):
    """The weights are square."""
    b = like(1024, 1024, dtype=dtype)
    if blocks is not None:
        b = jax_hopper.Quantized(b, like(*blocks, dtype=scales), zero_points and like(*blocks, dtype=zero_points))
    return _variant(jax_hopper.matmul, a=like(M, 1024, dtype=inputs), b=b, **options)


def gated(M, K, N, **options):
    return _variant(jax_hopper.gated_matmul, x=like(M, K), w_gate=like(K, N), w_up=like(K, N), **options)


def ragged(**options):
    arrays = {"lhs": like(4096, 512), "rhs": like(8, 512, 1024), "group_sizes": like(8, dtype=I32)}
    return _variant(jax_hopper.ragged_dot, ("lhs", "rhs"), **arrays, **options)


def moe(T=4096, is_packed=False, **options):
    up = (
        {"w_gate": like(8, 512, 2, 768), "w_up": None}
        if is_packed
        else dict.fromkeys(("w_gate", "w_up"), like(8, 512, 768))
    )
    arrays = {"x": like(T, 512), "w_down": like(8, 768, 512), "experts": like(T, 2, dtype=I32), "weights": like(T, 2)}
    return _variant(jax_hopper.moe, ("x", "w_down", *["w_gate"] * is_packed), **up | arrays | options)


def loss(T=1024, **options):
    arrays = {"x": like(T, 512), "w": like(512, 8192), "labels": like(T, dtype=I32)}
    return _variant(jax_hopper.linear_cross_entropy, ("x", "w"), **arrays, **options)


def _ring(query, key, value):
    mesh = jax.sharding.AbstractMesh((4,), ("ring",), (jax.sharding.AxisType.Auto,))
    attend = functools.partial(jax_hopper.ring_attention, axis_name="ring", is_causal=True, local_window_size=900)
    return jax.shard_map(attend, mesh=mesh, in_specs=P(None, "ring"), out_specs=P(None, "ring"))(query, key, value)


def _tangent(*moving):
    """An op that gives attention's tangent, in the direction of some of its own arguments."""

    def op(**arguments):
        primals = {name: arguments[name] for name in moving}
        return jax.jvp(lambda primals: jax_hopper.attention(**arguments | primals), [primals], [primals])[1]

    return {"op": op, "wrt": ()}


def _scaled(op, *names):
    """The op, with a scale for each row of the named arguments."""

    def scaled(**arguments):
        own = {name: jax_hopper.Quantized(arguments[name], arguments[name][..., :1].astype(F32)) for name in names}
        return op(**arguments | own)

    return scaled


def _with_one_query_scale(query, **arguments):
    return jax_hopper.attention(jax_hopper.Quantized(query, 0.5), **arguments)


def _masks(T=512, S=512):
    ranges, ids = (like(2, T, dtype=I32),) * 2, (like(2, T, dtype=I32), like(2, S, dtype=I32))
    return {"mask": like(2, 1, T, S, dtype=F32), "key_ranges": ranges, "segment_ids": ids}


def _scores(T=512, S=512):
    return {"softcap": 30.0, "bias": like(1, 4, T, S), "sinks": like(4, dtype=F32), "scale": like(dtype=F32)}


def _with_mods(table, gates, **arguments):
    def score_mod(score, b, h, q, k):
        return score * gates[b, k] * gates[b, q] + table[h, k - q] * table[h, k + q] * gates[0, 0]

    return jax_hopper.attention(**arguments, score_mod=score_mod, mask_mod=lambda b, h, q, k: q >= k)


def _by_distance(table, **arguments):
    def score_mod(score, b, h, q, k):
        return score + table[h, jnp.abs(k - q)]

    return jax_hopper.attention(**arguments, score_mod=score_mod)


def _mod_tangent(**arguments):
    primals = {name: arguments[name] for name in _CAPTURED}
    return jax.jvp(lambda primals: _with_mods(**arguments | primals), [primals], [primals])[1]


def _every_operation(x, b, h, q, k):
    names = "neg abs floor ceil sqrt exp exp2 log expm1 log1p tanh erf erfc stop_gradient"
    for name in names.split():
        x = getattr(lax, name)(x)
    x = lax.rem(x / (q - k), x**x)
    n = lax.bitcast_convert_type(x, I32) * x.astype(I32)
    n = lax.shift_right_logical(lax.rem(lax.div(n, q), k) << q >> k, q) & (~n | k) ^ q
    return jnp.where((n == q) | (n != k) | (n < h) | (n <= b), jnp.clip(x, 0, 1), 0)


def _in_64_bits(**arguments):
    with jax.enable_x64():
        return jax_hopper.attention(**arguments, mask_mod=lambda b, h, q, k: jnp.sqrt(0.5 * (q - k)) / 3 < 9)


_CAPTURED = {"table": like(4, 100), "gates": like(2, 512, dtype=F32)}
_MODS = {"op": _with_mods, **_CAPTURED}
_BY_DISTANCE = {"op": _by_distance, "table": like(4, 100), "wrt": (*QKV, "table")}
_DROPOUT = {"dropout_rate": 0.1, "dropout_rng": like(2, dtype=jnp.uint32)}
_LONG = {"B": 4, "T": 4096, "N": 16, "is_causal": True}
_SCALES = {"a_scale": like(512, 1, dtype=F32), "b_scale": like(dtype=F32)}
_PORTABLE = {"implementation": "portable"}
_FLOAT8 = {"dtype": E4M3, "wrt": ()}
_INT8 = {"dtype": jnp.int8, "op": _scaled(jax_hopper.paged_attention, "key_pages", "value_pages")}

VARIANTS = {
    "attention, head size 64": attention(D=64, K=16, **_LONG),
    "attention, head size 64, forward": attention(D=64, wrt=(), **_LONG),
    "attention, head size 128": attention(K=4, **_LONG),
    "attention, head size 128, short": attention(is_causal=True, return_residual=True),
    "attention, head size 256": attention(D=256, dtype=F16),
    "attention, head sizes 192 and 128": attention(D=192, Dv=128, key_value_seq_lengths=like(2, dtype=I32)),
    "attention, head size 72": attention(D=72, dtype=F16),
    "attention, masks": attention(**_masks(), reproducible=True),
    "attention, dropout": attention(D=64, **_DROPOUT),
    "attention, softcap": attention(softcap=30.0, **_DROPOUT),
    "attention, traced scale": attention(scale=like(dtype=F32)),
    "attention, learned scores": attention(**_scores(), wrt=(*QKV, "bias", "sinks", "scale")),
    "attention, reproducible": attention(reproducible=True, bias=like(4, 1, 512), wrt=(*QKV, "bias")),
    "attention, ring": attention(T=2048, op=_ring),
    "attention, few queries": attention(T=24, S=8192, N=8, sinks=like(8, dtype=F32)),
    "attention, short sequences": attention(T=24, K=4, D=320),
    "attention, few keys": attention(S=40, D=64, dtype=F32, return_residual=True),
    "attention, head size 512, long": attention(T=32768, D=512, is_causal=True),
    "attention, wide float32, long": attention(T=32768, D=160, dtype=F32, **_masks(32768, 32768), **_DROPOUT),
    "attention, float32": attention(dtype=F32, sinks=like(4, dtype=F32), return_max_logits=True),
    "tangent": attention(is_causal=True, **_tangent(*QKV)),
    "tangent of the query, head size 256": attention(D=256, bias=like(512), **_tangent("query")),
    "tangent of everything": attention(
        D=72, **_masks(), **_scores(), **_DROPOUT, **_tangent(*QKV, "bias", "sinks", "scale")
    ),
    "portable tangent": attention(**_DROPOUT, **_tangent(*QKV), **_PORTABLE),
    "portable attention, everything": attention(D=40, **_masks(), **_scores(), **_DROPOUT, **_PORTABLE),
    "portable attention, float32": attention(D=160, dtype=F32, softcap=30.0, **_PORTABLE),
    "portable attention, highest": attention(D=64, dtype=F32, precision="highest", **_PORTABLE),
    "portable attention, sm_80": attention(architecture="sm_80", bias=like(512, 1), wrt=(*QKV, "bias")),
    "portable attention, query mask": attention(mask=like(512, 1, dtype=bool), wrt=(), **_PORTABLE),
    "functions": attention(**_MODS, softcap=30.0, wrt=(*QKV, *_CAPTURED)),
    "portable functions": attention(**_MODS, **_PORTABLE),
    "functions, every operation": decode(score_mod=_every_operation, query_offset=9),
    "largest scores": attention(return_max_logits=True, wrt=()),
    "largest scores, portable": attention(return_max_logits=True, wrt=(), **_PORTABLE),
    "by distance": attention(T=2048, **_BY_DISTANCE),
    "by distance, bias and dropout": attention(**_BY_DISTANCE, **_DROPOUT, bias=like(512)),
    "by distance, whole bias": attention(**_BY_DISTANCE, bias=like(512, 512)),
    "by distance, few queries": attention(T=32, S=1024, **_BY_DISTANCE),
    "functions, 64 bits": attention(op=_in_64_bits, wrt=()),
    "functions, tangent": attention(op=_mod_tangent, **_CAPTURED, wrt=()),
    "functions, decode": decode(**_MODS, query_offset=like(2, dtype=I32)),
    "decode, one sequence": decode(B=1),
    "decode, everything": decode(T=4, **_masks(4, 4096), **_scores(4, 4096), **_DROPOUT),
    "decode, pages of 16": paged(),
    "decode, float8 pages": paged(page_size=256, dtype=E4M3, key_scale=like(2), value_scale=like()),
    "latent": latent(value_size=512),
    "latent, one sequence": latent(B=1, N=16, D=128, value_size=128),
    "batch invariant": paged(batch_invariant=True),
    "prefill, pages of 16": paged(T=256),
    "prefill, float8 pages": paged(T=256, dtype=E4M3, key_scale=like(2), value_scale=like()),
    "prefill, float8 heads of 192": paged(T=256, dtype=E4M3, D=192),
    "prefill, ragged": ragged_pages(),
    "prefill, portable": paged(T=256, page_size=20, dtype=jnp.float8_e5m2, key_scale=like(2), value_scale=like()),
    "decode, int8 pages": paged(**_INT8),
    "prefill, int8 pages": paged(T=256, **_INT8),
    "prefill, int8 pages, portable": paged(T=256, **_INT8, **_PORTABLE),
    "float8 attention": attention(T=24, S=8192, bias=like(8192), **_FLOAT8),
    "float8 attention, everything": attention(
        op=_scaled(_by_distance, *QKV), table=like(4, 100), **_scores(), **_DROPOUT, **_FLOAT8
    ),
    "float8 attention, plain": attention(op=_with_one_query_scale, **_FLOAT8),
    "float8 attention, plain and wide": attention(op=_scaled(jax_hopper.attention, "query"), D=256, **_FLOAT8),
    "float8 attention, ragged": ragged_pages(E4M3, 256, value_scale=like()),
    "float8 attention, largest scores": attention(return_max_logits=True, **_FLOAT8),
    "matmul, clusters": matmul(8192, 4096, 8192, wrt=("a", "b")),
    "matmul, few rows": matmul(16, 4096, 4096),
    "matmul, split K": matmul(768, 32768, 768),
    "matmul, split K in a cluster": matmul(16, 8192, 1024),
    "matmul, stream-K": matmul(5120, 13824, 5120),
    "matmul, float8, split K in a cluster": matmul(16, 8192, 1024, E4M3, transpose_b=True),
    "matmul, float8, stream-K": matmul(2176, 16384, 2048, E4M3, transpose_b=True),
    "matmul, bias and gelu": matmul(4096, 256, 4096, bias=like(4096), activation="gelu", wrt=("bias",)),
    "matmul, relu in float32": matmul(4096, 256, 4096, F16, activation="relu", preferred_element_type=F32),
    "matmul, float8": matmul(512, 256, 8192, E4M3, transpose_b=True, activation="gelu_exact", **_SCALES),
    "matmul, gated": gated(4096, 512, 4096, wrt=("x",)),
    "matmul, gated, few rows": gated(16, 512, 4096),
    "matmul, ragged": ragged(),
    "narrow, int8": narrow(4096, jnp.int8, (1, 1024), F32, jnp.int8, activation="relu", wrt=("a",)),
    "narrow, int4": narrow(16, jnp.int4, (8, 1024), BF16, jnp.int4),
    "narrow, int4 with no zero points": narrow(16, jnp.int4, (8, 1024)),
    "narrow, int4 of many rows": narrow(4096, jnp.uint4, (8, 1024), F16, F32, F16),
    "narrow, MXFP4": narrow(16, jnp.float4_e2m1fn, (1024, 32), jnp.float8_e8m0fnu, transpose_b=True),
    "narrow, stream-K": _variant(
        jax_hopper.matmul, a=like(16, 8192, dtype=F16), b=like(8192, 57344, dtype=jnp.float4_e2m1fn)
    ),
    "narrow, groups of many rows": narrow(4096, jnp.int4, (8, 1024)),
    "narrow, float8 of few rows": narrow(16, E4M3),
    "narrow, float8": narrow(128, E4M3, (8, 8), F32, transpose_b=True),
    "matmul, block-scaled float8": _variant(
        jax_hopper.float8.dot_general, ("rhs",), lhs=like(4096, 4096), rhs=like(4096, 4096), dimension_numbers=_LINEAR
    ),
    "moe, float8": moe(float8=True),
    "moe": moe(),
    "moe, packed": moe(is_packed=True, activation="gelu"),
    "moe, ungated": moe(w_gate=None, activation="relu"),
    "moe, biases and a function": moe(
        activation=lambda gate, up: gate * jax.nn.sigmoid(1.702 * gate) * (jnp.clip(up, -7, 7) + 1),
        biases=(like(8, 768), like(8, 768), None),
    ),
    "moe, exact GELU": moe(activation="gelu_exact"),
    "loss, mean": loss(reduction="mean"),
    "loss, few tokens": loss(T=16, softcap=30.0, return_entropy=True),
    "portable matmul, float32": matmul(512, 63, 4096, F32, activation="gelu", **_SCALES, **_PORTABLE),
    "portable matmul, gated": gated(512, 512, 512, wrt=("x",), architecture="sm_80"),
    "portable matmul, ragged": ragged(**_PORTABLE),
}


def save(folder, names):
    """Writes the lowered program of each that the folder lacks."""
    for name in names:
        if not (path := Path(folder, f"{name}.mlir")).exists():
            os.environ["JAX_HOPPER_TARGET"] = VARIANTS[name].architecture
            path.write_text(VARIANTS[name].lower().as_text())
