"""Functions of floats that Triton lacks, good to a few units in float32's last place."""

import math

import triton
import triton.language as tl

from jax_hopper.kernels.common import intrinsics

LOG2E = tl.constexpr(math.log2(math.e))
_ROOT_OF_PI = tl.constexpr(math.sqrt(math.pi))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    # Near zero the quotient cancels, and the Taylor series is as exact as float32.
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    result = tl.where(square < 0.0625, series, 1.0 - 2.0 / (tl.exp2(tl.minimum(x, 20.0) * (2 * LOG2E)) + 1.0))
    return tl.where(x == x, result, x)


@triton.jit
def over_one_plus_exp2(x: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """For the logistic function. Unlike a form with `tanh`, it keeps its relative accuracy where it is small."""
    divisor = 1.0 + tl.exp2(exponent)
    if intrinsics.IS_AVAILABLE and divisor.dtype == tl.float32:
        # One instruction, where a division takes five.
        x *= tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [divisor], tl.float32, True, pack=1)
    else:
        x /= divisor
    return x


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    series = x + x * x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720)))))
    return tl.where(tl.abs(x) < 0.25, series, tl.exp(x) - 1.0)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    # The quotient makes up for the rounding of the sum.
    rounded = 1.0 + x
    return tl.where(rounded == 1.0, x, tl.log(rounded) * tl.where(rounded == x, 1.0, x / (rounded - 1.0)))


@triton.jit
def erfc(x: tl.tensor) -> tl.tensor:
    # Laplace's continued fraction, for where the difference cancels.
    fraction = x
    for depth in tl.static_range(20, 0, -1):
        fraction = x + depth / 2 / fraction
    return tl.where(x < 1.5, 1.0 - tl.erf(x), tl.exp(-x * x) / (_ROOT_OF_PI * fraction))


@triton.jit
def power(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    size = tl.where((y == 0) | (tl.abs(x) == 1), 1.0, tl.exp2(y * tl.log2(tl.abs(x))))
    of_negative = tl.where(tl.floor(y) == y, size, tl.where(x == float("-inf"), size, float("nan")))
    return tl.where(x < 0, tl.where(y - tl.floor(y * 0.5) * 2 == 1, -size, of_negative), size)
