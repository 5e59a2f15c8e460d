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
