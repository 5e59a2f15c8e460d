"""Instructions for plain Triton kernels that the language lacks."""

from typing import Any

import triton
import triton.language as tl

# Triton's interpreter runs none.
IS_AVAILABLE = tl.constexpr(not triton.knobs.runtime.interpret)


@triton.jit
def quick_tanh(x: tl.tensor) -> tl.tensor:
    """Good to 2**-11."""
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def absolute(x: tl.tensor) -> tl.tensor:
    """LLVM takes two instructions for an int32's."""
    if IS_AVAILABLE and x.dtype == tl.int32:
        return tl.inline_asm_elementwise("abs.s32 $0, $1;", "=r,r", [x], tl.int32, is_pure=True, pack=1)
    else:
        return tl.abs(x)


@triton.constexpr_function
def int8_code(word: str, low: str, high: str, order: tuple[int, int] = (0x4140, 0x4342)) -> str:
    """Four int8 as two pairs of float16. Each byte becomes the mantissa of 1024, which one subtraction takes away."""
    pairs = "".join(
        f" prmt.b32 {pair}, raised, 0x64646464, {bytes}; sub.rn.f16x2 {pair}, {pair}, least;"
        for pair, bytes in zip((low, high), order, strict=True)
    )
    return f"{{ .reg .b32 raised, least; mov.b32 least, 0x64806480; xor.b32 raised, {word}, 0x80808080;{pairs} }}"


@triton.jit
def int8_to_float16(x: tl.tensor) -> tl.tensor:
    """A cast is too slow to keep up with memory."""
    if IS_AVAILABLE:
        return tl.inline_asm_elementwise(int8_code("$2", "$0", "$1"), "=r,=r,r", [x], tl.float16, True, 4)
    else:
        return x.to(tl.float16)


@triton.constexpr_function
def _pairs_code(dtype: tl.dtype) -> str:
    if dtype == tl.int8:
        return str(int8_code("$2", "$0", "$1", (0x4240, 0x4341)))
    cast = f"cvt.rn.f16x2.{'e4m3' if dtype == tl.float8e4nv else 'e5m2'}x2"
    return (
        "{ .reg .b32 parted; .reg .b16 low, high; prmt.b32 parted, $2, 0, 0x3120; mov.b32 {low, high}, parted;"
        f" {cast} $0, low; {cast} $1, high; }}"
    )


@triton.jit
def widen_pairs(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """The first and the second 8-bit number of each int16, in float16. Float8 needs a GPU that has it."""
    if IS_AVAILABLE:
        return tl.inline_asm_elementwise(_pairs_code(DTYPE), "=&r,=&r,r", [pairs], (tl.float16, tl.float16), True, 2)
    else:
        return [x.to(tl.int8).to(DTYPE, bitcast=True).to(tl.float16) for x in (pairs, pairs >> 8)]


@triton.constexpr_function
def _load_code(bits: int) -> str:
    return f"{{ .reg .b64 at; mad.wide.s32 at, $2, {bits // 8}, $1; ld.global.nc.b{bits} $0, [at]; }}"


@triton.jit
def gather(table: tl.tensor, index: tl.tensor) -> tl.tensor:
    """In the layout of whatever uses it. Triton would load in another, and convert through shared memory."""
    BITS: tl.constexpr = table.dtype.element_ty.primitive_bitwidth
    if IS_AVAILABLE and (BITS == 16 or BITS == 32):
        REGISTERS: tl.constexpr = "=r,l,r" if BITS == 32 else "=h,l,r"
        operands = [table.to(tl.int64), index]
        return tl.inline_asm_elementwise(_load_code(BITS), REGISTERS, operands, table.dtype.element_ty, True, 1)
    else:
        return tl.load(table + index)


@tl.core.builtin
def _scalar(value: tl.constexpr, dtype: tl.constexpr, _semantic: Any = None) -> tl.tensor:
    return _semantic.make_scalar(value.value, dtype.value)


@triton.jit
def constant(VALUE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """For Gluon kernels too, whose `full` wants a layout."""
    if IS_AVAILABLE:
        return _scalar(VALUE, DTYPE)
    else:
        return tl.full([], VALUE, DTYPE)
