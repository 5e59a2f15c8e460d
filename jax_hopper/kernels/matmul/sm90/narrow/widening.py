"""Turns words of two narrow numbers into words of the inputs' 16-bit dtype, with one rounding at most."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jax_hopper.kernels.matmul.sm90.entries import block_k
from jax_hopper.kernels.matmul.sm90.narrow import nibbles
from jax_hopper.kernels.sm90 import fragments, ptx
from jax_hopper.spec.matmul.params import FLOAT8_TYPES, MatmulSpec


class Format(NamedTuple):
    dtype: gl.constexpr  # The name of the weights'.
    bits: gl.constexpr
    # How zero points are subtracted: from "pairs" if 16 bits hold every difference, else from "floats". Or None.
    zero_points: gl.constexpr
    # What scales multiply: "pairs" or "floats" of weights, or the sums of a "run" of K or of a "tile". Or None.
    scales: gl.constexpr
    has_zero_points: gl.constexpr
    has_scales: gl.constexpr
    takes_high_nibbles: gl.constexpr  # Whether `nibbles.py` widens them.


def format_of(spec: MatmulSpec, scales_runs: bool) -> Format:
    (lhs, rhs), scales, zero_points = spec.inputs[:2], spec.inputs.block_scales, spec.inputs.zero_points
    subtracted = multiplied = None
    if zero_points is not None:
        subtracted = "pairs" if zero_points.dtype == rhs.dtype and jnp.issubdtype(rhs.dtype, jnp.integer) else "floats"
    if scales is not None:
        is_held = scales.dtype == lhs.dtype or (scales.dtype, lhs.dtype) == (jnp.float8_e8m0fnu, jnp.bfloat16)
        # Float8 widens to float16 alone.
        stays_paired = is_held and (rhs.dtype not in FLOAT8_TYPES or lhs.dtype == jnp.float16)
        if subtracted == "floats":
            multiplied = "floats"
        elif block_k(spec, scales, spec.rhs_transposed) is None:
            multiplied = "tile"
        else:
            multiplied = "run" if scales_runs else "pairs" if stays_paired else "floats"
    facts = rhs.dtype.name, jax.dtypes.itemsize_bits(rhs.dtype), subtracted, multiplied
    high = rhs.dtype in (jnp.int4, jnp.uint4) and not spec.rhs_transposed and multiplied in ("run", "tile")
    return Format(*map(gl.constexpr, (*facts, subtracted is not None, multiplied is not None, high)))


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
def _twice(values: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Words that hold a number which `DTYPE` has, in both halves."""
    return values.to(DTYPE).to(gl.uint16, bitcast=True).to(gl.int32) * 0x10001


@gluon.constexpr_function
def _excess(weights: str, wide: gl.dtype) -> float:
    """Over an integer's value, of the float whose mantissa it becomes. That float's last place is 1."""
    if (weights, wide) == ("int8", gl.bfloat16):
        return 0.0
    return 2.0**wide.fp_mantissa_width + {"uint4": 0, "int4": 8, "int8": 128}[weights]


@gluon.jit
def staged(values: gl.tensor, INDEX: gl.constexpr, format: Format, DTYPE: gl.constexpr) -> gl.tensor:
    """The words that a stage holds for the array of entries with that index."""
    ARE_ZERO_POINTS: gl.constexpr = INDEX == 0 and format.has_zero_points
    if (format.zero_points if ARE_ZERO_POINTS else format.scales) != "pairs":
        return values.to(gl.int32, bitcast=True)
    elif ARE_ZERO_POINTS:
        return _twice(values + _excess(format.dtype, DTYPE), DTYPE)
    else:
        return _twice(values, DTYPE)


@gluon.jit
def factors(entries: gl.tuple, format: Format, DTYPE: gl.constexpr, like: gl.tensor) -> gl.tensor:
    """The scales, where they are staged as floats."""
    scales = entries[len(entries) - 1].to(gl.float32, bitcast=True)
    return fragments.along_rows(nibbles.made_up(scales, DTYPE) if format.takes_high_nibbles else scales, like)


@gluon.jit
def _nibbles(words: gl.tensor, entries: gl.tuple, format: Format, DTYPE: gl.constexpr) -> gl.tensor:
    excesses = entries[0]
    if not format.has_zero_points:
        excesses = _twice(gl.full_like(excesses, _excess(format.dtype, DTYPE), dtype=gl.float32), DTYPE)
    return nibbles.widen(words, excesses, format.dtype == "int4", DTYPE)


@gluon.jit
def _integers(words: gl.tensor, entries: gl.tuple, format: Format, DTYPE: gl.constexpr) -> gl.tensor:
    EXPONENT: gl.constexpr = 0x4300 if DTYPE == gl.bfloat16 else 0x6400
    SIGN: gl.constexpr = 0 if format.dtype == "uint4" else 1 << format.bits - 1
    EXCESS: gl.constexpr = _excess(format.dtype, DTYPE)
    if EXCESS == 0:
        # The mantissa is a bit short, so the sign goes to a float that is subtracted, and doubles it.
        pairs = _on_pairs("sub", _masked(words, SIGN - 1, EXPONENT), _masked(words, SIGN, EXPONENT), DTYPE)
    else:
        pairs = _masked(words, (1 << format.bits) - 1, EXPONENT | SIGN)
    if format.zero_points == "pairs":
        pairs = _on_pairs("sub", pairs, fragments.along_rows(entries[0], words), DTYPE)
    elif EXCESS != 0:
        pairs = _on_pairs("sub", pairs, _twice(gl.to_tensor(EXCESS), DTYPE), DTYPE)
    return pairs


@gluon.jit
def _float4(words: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Its bits make a float with the least of exponents, which a power of two then puts right."""
    POWER: gl.constexpr = 0x7E80 if DTYPE == gl.bfloat16 else 0x7400
    if DTYPE == gl.bfloat16:
        # One product makes both shifts, since the two copies do not overlap.
        small = _masked(_masked(words, 15, 0) * (1 << 6 | 1 << 12), 0x8000 | 7 << 6, 0)
    else:
        small = _masked(words << 9, 7 << 9, 0) | _masked(words << 12, 0x8000, 0)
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
def widen(words: gl.tensor, entries: gl.tuple, format: Format, DTYPE: gl.constexpr) -> gl.tensor:
    """`entries` are the staged words for each row. Going through float32 takes five more instructions for a pair."""
    IS_FLOAT8: gl.constexpr = format.dtype == "float8_e4m3fn" or format.dtype == "float8_e5m2"
    if IS_FLOAT8:
        pairs = _float8(words, format)
    elif format.dtype == "float4_e2m1fn":
        pairs = _float4(words, DTYPE)
    elif format.takes_high_nibbles:
        pairs = _nibbles(words, entries, format, DTYPE)
    else:
        pairs = _integers(words, entries, format, DTYPE)
    if format.scales == "floats" or (IS_FLOAT8 and DTYPE != gl.float16):
        halves = ptx.widen_pair(pairs, gl.float16 if IS_FLOAT8 else DTYPE)
        if format.zero_points == "floats":
            halves = [x - fragments.along_rows(entries[0].to(gl.float32, bitcast=True), x) for x in halves]
        if format.scales == "floats":
            halves = [x * factors(entries, format, DTYPE, x) for x in halves]
        pairs = ptx.round_pair(halves[0], halves[1], DTYPE, False)
    elif format.scales == "pairs":
        pairs = _on_pairs("mul", pairs, fragments.along_rows(entries[len(entries) - 1], words), DTYPE)
    return pairs
