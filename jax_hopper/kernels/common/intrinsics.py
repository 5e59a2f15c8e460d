"""Instructions for plain Triton kernels that the language lacks."""

import triton
import triton.language as tl

# Triton's interpreter runs none.
IS_AVAILABLE = tl.constexpr(not triton.knobs.runtime.interpret)


@triton.jit
def quick_tanh(x: tl.tensor) -> tl.tensor:
    """Good to 2**-11."""
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
