"""Turns words of two narrow numbers into their true values, each rounded once to the inputs' 16-bit dtype."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jax_hopper.kernels.matmul.sm90.narrow import entries
from jax_hopper.kernels.sm90 import fragments, ptx
from jax_hopper.spec.matmul.params import FLOAT8_TYPES, MatmulSpec


class Format(NamedTuple):
    dtype: gl.constexpr  # The name of the weights'.
    bits: gl.constexpr
    # Whether 16 bits hold every difference from a zero point.
    subtracts_exactly: gl.constexpr
    # Whether the sums take the scales, which all of K shares.
    scales_sums: gl.constexpr
    # Whether pairs can be finished by 16-bit arithmetic, which takes a fifth of the instructions of float32.
    stays_paired: gl.constexpr


def format_of(spec: MatmulSpec) -> Format:
    (lhs, rhs), scales, zero_points = spec.inputs[:2], spec.inputs.block_scales, spec.inputs.zero_points
    is_exact = zero_points is None or (zero_points.dtype == rhs.dtype and jnp.issubdtype(rhs.dtype, jnp.integer))
    scales_sums = scales is not None and is_exact and entries.block_k(spec, scales) is None
    held = (lhs.dtype, jnp.dtype(jnp.float8_e8m0fnu)) if lhs.dtype == jnp.bfloat16 else (lhs.dtype,)
    stays_paired = is_exact and (scales is None or scales_sums or scales.dtype in held)
    # Float8 widens to float16 alone.
    stays_paired &= rhs.dtype not in FLOAT8_TYPES or lhs.dtype == jnp.float16
    facts = rhs.dtype.name, jax.dtypes.itemsize_bits(rhs.dtype), is_exact, scales_sums, stays_paired
    return Format(*map(gl.constexpr, facts))


@gluon.jit
def _on_pairs(OP: gl.constexpr, x: gl.tensor, y: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    CODE: gl.constexpr = f"{OP}.rn.{'bf16' if DTYPE == gl.bfloat16 else 'f16'}x2 $0, $1, $2;"
    return gl.inline_asm_elementwise(CODE, "=r,r,r", [x, y], gl.int32, is_pure=True, pack=1)


@gluon.jit
def _masked(words: gl.tensor, KEPT: gl.constexpr, FLIPPED: gl.constexpr) -> gl.tensor:
    """`half & KEPT ^ FLIPPED` for either half, in one instruction."""
    CODE: gl.constexpr = f"lop3.b32 $0, $1, {KEPT * 0x10001}, {FLIPPED * 0x10001}, 0x6a;"
    return gl.inline_asm_elementwise(CODE, "=r,r", [words], gl.int32, is_pure=True, pack=1)


@gluon.jit
def _twice(per_row: gl.tensor, like: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Words that hold a number which `DTYPE` has, in both halves."""
    bits = per_row.to(DTYPE).to(gl.uint16, bitcast=True).to(gl.int32)
    return fragments.along_rows(bits * 0x10001, like)


@gluon.jit
def _integers(words: gl.tensor, zero_points: gl.tuple, format: Format, DTYPE: gl.constexpr) -> gl.tensor:
    """Each becomes the mantissa of a float whose last place is 1. That float's own value is then subtracted."""
    POWER: gl.constexpr = 128 if DTYPE == gl.bfloat16 else 1024
    EXPONENT: gl.constexpr = 0x4300 if DTYPE == gl.bfloat16 else 0x6400
    SIGN: gl.constexpr = 0 if format.dtype == "uint4" else 1 << format.bits - 1
    if POWER == SIGN:
        # The mantissa is a bit short, so the sign goes to the float that is subtracted, and doubles it.
        pairs = _on_pairs("sub", _masked(words, SIGN - 1, EXPONENT), _masked(words, SIGN, EXPONENT), DTYPE)
        if len(zero_points) > 0:
            pairs = _on_pairs("sub", pairs, _twice(zero_points[0], words, DTYPE), DTYPE)
    else:
        excess = gl.to_tensor(1.0 * (POWER + SIGN))
        if len(zero_points) > 0:
            excess += zero_points[0]
        raised = _masked(words, (1 << format.bits) - 1, EXPONENT | SIGN)
        pairs = _on_pairs("sub", raised, _twice(excess, words, DTYPE), DTYPE)
    return pairs


@gluon.jit
def _float4(words: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Its bits make a float with the least of exponents, which a power of two then puts right."""
    SHIFT: gl.constexpr = 6 if DTYPE == gl.bfloat16 else 9
    POWER: gl.constexpr = 0x7E80 if DTYPE == gl.bfloat16 else 0x7400
    small = _masked(words << SHIFT, 7 << SHIFT, 0) | _masked(words << 12, 0x8000, 0)
    return _on_pairs("mul", small, gl.to_tensor(POWER * 0x10001), DTYPE)


@gluon.jit
def _float8(words: gl.tensor, format: Format) -> gl.tensor:
    """To float16."""
    CODE: gl.constexpr = (
        "prmt.b32 $0, $1, 0, 0x2404;"
        if format.dtype == "float8_e5m2"
        else "{ .reg .b16 both, rest; prmt.b32 $0, $1, 0, 0x20; mov.b32 {both, rest}, $0;"
        " cvt.rn.f16x2.e4m3x2 $0, both; }"
    )
    return gl.inline_asm_elementwise(CODE, "=r,r", [words], gl.int32, is_pure=True, pack=1)


@gluon.jit
def widen(words: gl.tensor, zero_points: gl.tuple, scales: gl.tuple, format: Format, DTYPE: gl.constexpr) -> gl.tensor:
    """Each of the tuples is empty, or holds a float32 for each row."""
    IS_FLOAT8: gl.constexpr = format.dtype == "float8_e4m3fn" or format.dtype == "float8_e5m2"
    if IS_FLOAT8:
        pairs = _float8(words, format)
    elif format.dtype == "float4_e2m1fn":
        pairs = _float4(words, DTYPE)
    else:
        pairs = _integers(words, zero_points if format.subtracts_exactly else (), format, DTYPE)
    if not format.stays_paired:
        halves = ptx.widen_pair(pairs, gl.float16 if IS_FLOAT8 else DTYPE)
        if not format.subtracts_exactly:
            halves = [x - fragments.along_rows(zero_points[0], x) for x in halves]
        if len(scales) > 0:
            halves = [x * fragments.along_rows(scales[0], x) for x in halves]
        pairs = ptx.round_pair(halves[0], halves[1], DTYPE, False)
    elif len(scales) > 0:
        pairs = _on_pairs("mul", pairs, _twice(scales[0], words, DTYPE), DTYPE)
    return pairs
