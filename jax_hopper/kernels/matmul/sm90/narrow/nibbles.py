"""Widens 4-bit integers from both halves of their bytes, which spares a shift for every other word.

A thread's first column is in the low nibbles, and its second in the high ones. Those reach beyond the mantissa of a
bfloat16. But up to twice the least normal number, a float is linear in its bits. So a high nibble is read as such a
number, and multiplied by the largest power of two. That leaves it too small, which its scale makes up for.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def widen(words: gl.tensor, excesses: gl.tensor, IS_SIGNED: gl.constexpr, DTYPE: gl.constexpr) -> gl.tensor:
    """`excesses` are each column's pairs of what a float has too much if a low nibble is its mantissa."""
    COUNT: gl.constexpr = words.shape[1] // 2
    CONSTRAINTS: gl.constexpr = "=&r," * COUNT + "r," * COUNT + "r,r"
    return gl.inline_asm(_code(COUNT, IS_SIGNED, DTYPE), CONSTRAINTS, (words, excesses), words.type, is_pure=True)


@gluon.jit
def made_up(scales: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    CODE: gl.constexpr = f"mov.f32 $0, $2; mul.f32 $1, $3, {2.0 ** _shortfall(DTYPE)};"
    return gl.inline_asm(CODE, "=f,=f,f,f", [scales], scales.type, is_pure=True)


@gluon.constexpr_function
def _shortfall(wide: gl.dtype) -> int:
    """Of a widened high nibble, in powers of two."""
    return int(wide.fp_mantissa_width) - 5


@gluon.constexpr_function
def _code(count: int, is_signed: bool, wide: gl.dtype) -> str:
    pairs, mantissa, signs = (
        f"{'bf16' if wide == gl.bfloat16 else 'f16'}x2",
        wide.fp_mantissa_width,
        0x80008 * is_signed,
    )

    def power(exponent: int) -> int:
        return int((exponent + wide.exponent_bias << mantissa) * 0x10001)

    code = (
        f"{{ .reg .b32 masked, largest, factor, term; mov.b32 largest, {power(wide.exponent_bias)};"
        f" mov.b32 factor, {power(-_shortfall(wide)) | 0x80008000}; mov.b32 term, {power(mantissa - _shortfall(wide))};"
        f" fma.rn.{pairs} term, ${2 * count + 1}, factor, term;"
    )
    for low in range(0, count, 2):
        code += (
            f" lop3.b32 masked, ${count + low}, 0xf000f, {power(mantissa) | signs}, 0x6a;"
            f" sub.rn.{pairs} ${low}, masked, ${2 * count};"
            f" lop3.b32 masked, ${count + low + 1}, 0xf000f0, {signs << 4}, 0x6a;"
            f" fma.rn.{pairs} ${low + 1}, masked, largest, term;"
        )
    return code + " }"
