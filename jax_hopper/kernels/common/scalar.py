"""Runs a `Program` on tensors that broadcast, with XLA's results for edge cases that Triton leaves undefined."""

from typing import Any

import triton
import triton.language as tl
from triton.language.extra import libdevice

from jax_hopper.kernels.common import elementary, intrinsics
from jax_hopper.spec.scalar.program import Program


@triton.constexpr_function
def _length(program: Program) -> int:
    return len(program.steps)


@triton.constexpr_function
def _op(program: Program, step: int) -> str:
    return program.steps[step].op


@triton.constexpr_function
def _dtype(program: Program, step: int) -> Any:
    return getattr(tl, program.steps[step].dtype.replace("bool", "int1"))


@triton.constexpr_function
def _input(program: Program, step: int, place: int) -> int:
    """The last stands for any that the step lacks."""
    return program.steps[step].inputs[: place + 1][-1]


@triton.constexpr_function
def _parameter(program: Program, step: int) -> Any:
    own = program.steps[step]
    return own.constant.item() if own.op == "constant" else own.parameter


@triton.constexpr_function
def _wide(dtype: Any) -> Any:
    return tl.float32 if dtype in (tl.bfloat16, tl.float16) else dtype


@triton.constexpr_function
def _integers(dtype: Any, is_signed: bool) -> Any:
    return getattr(tl, f"{'' if is_signed else 'u'}int{dtype.primitive_bitwidth}")


@triton.jit
def evaluate(PROGRAM: tl.constexpr, arguments: tl.tuple) -> tl.tensor:
    """A table is passed as a pointer."""
    values: tl.tuple = ()
    for step in tl.static_range(_length(PROGRAM)):
        values += (_step(PROGRAM, step, arguments, values),)
    return values[len(values) - 1]


@triton.jit
def _step(PROGRAM: tl.constexpr, STEP: tl.constexpr, arguments: tl.tuple, values: tl.tuple) -> tl.tensor:
    OP: tl.constexpr = _op(PROGRAM, STEP)
    DTYPE: tl.constexpr = _dtype(PROGRAM, STEP)
    if OP == "argument":
        result = arguments[_parameter(PROGRAM, STEP)]
        if not result.dtype.is_ptr():
            result = result.to(DTYPE)
    elif OP == "constant":
        result = intrinsics.constant(_parameter(PROGRAM, STEP), _wide(DTYPE)).to(DTYPE)
    else:
        x, y = values[_input(PROGRAM, STEP, 0)], values[_input(PROGRAM, STEP, 1)]
        if OP == "load":
            result = intrinsics.gather(x, y)
        elif OP == "select_n":
            result = tl.where(x, values[_input(PROGRAM, STEP, 2)], y)
        elif OP == "bitcast_convert_type":
            result = x.to(DTYPE, bitcast=True)
        elif OP == "convert_element_type":
            result = _cast(x.to(_wide(x.dtype)), _wide(DTYPE))
        else:
            x, y = tl.broadcast(x.to(_wide(x.dtype)), y.to(_wide(x.dtype)))
            result = _on_numbers(OP, x, y)
        result = result.to(DTYPE)
    return result


@triton.jit
def _zeros_like(x: tl.tensor) -> tl.tensor:
    return tl.broadcast(x, intrinsics.constant(0, x.dtype))[1]


@triton.jit
def _cast(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if x.dtype.is_floating() and DTYPE.is_int() and not DTYPE.is_bool():
        LEAST: tl.constexpr = DTYPE.get_int_min_value()
        MOST: tl.constexpr = DTYPE.get_int_max_value()
        is_too_high = x >= MOST + 1.0
        within = tl.where((x == x) & ~is_too_high, tl.maximum(x, LEAST + 0.0), 0.0).to(DTYPE)
        result = tl.where(is_too_high, intrinsics.constant(MOST, DTYPE), within)
    else:
        result = x.to(DTYPE)
    return result


@triton.jit
def _on_numbers(OP: tl.constexpr, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    if OP == "add":
        result = x + y
    elif OP == "sub":
        result = x - y
    elif OP == "neg":
        result = -x
    elif OP == "abs":
        result = intrinsics.absolute(x)
    elif OP == "max":
        result = tl.maximum(x, y, tl.PropagateNan.ALL)
    elif OP == "min":
        result = tl.minimum(x, y, tl.PropagateNan.ALL)
    elif OP == "eq":
        result = x == y
    elif OP == "ne":
        result = x != y
    elif OP == "lt":
        result = x < y
    elif OP == "le":
        result = x <= y
    elif OP == "stop_gradient":
        result = x
    elif x.dtype.is_floating():
        result = _on_floats(OP, x, y)
    else:
        result = _on_integers(OP, x, y)
    return result


@triton.jit
def _on_floats(OP: tl.constexpr, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Each is rounded on its own. Fused with the next in one kernel and not in another, it would give two scores."""
    if OP == "mul":
        result = tl.fma(x, y, _zeros_like(x))
    elif OP == "div":
        result = x / y if x.dtype == tl.float64 else tl.div_rn(x, y)
    elif OP == "sqrt":
        result = tl.sqrt(x) if x.dtype == tl.float64 else tl.sqrt_rn(x)
    elif OP == "rem":
        if intrinsics.IS_AVAILABLE:
            # A GPU's `%` goes through a rounded quotient.
            result = libdevice.fmod(x, y)
        else:
            result = x % y
    elif OP == "floor":
        result = tl.floor(x)
    elif OP == "ceil":
        result = tl.ceil(x)
    elif OP == "exp":
        result = tl.exp(x)
    elif OP == "exp2":
        result = tl.exp2(x)
    elif OP == "log":
        result = tl.log(x)
    elif OP == "erf":
        result = tl.erf(x)
    elif OP == "erfc":
        result = elementary.erfc(x)
    elif OP == "expm1":
        result = elementary.expm1(x)
    elif OP == "log1p":
        result = elementary.log1p(x)
    elif OP == "tanh":
        result = elementary.tanh(x)
    elif OP == "logistic":
        result = elementary.over_one_plus_exp2(1.0, x * -elementary.LOG2E)
    else:
        tl.static_assert(OP == "pow")
        result = elementary.power(x, y)
    return result


@triton.jit
def _on_integers(OP: tl.constexpr, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    if OP == "mul":
        result = x * y
    elif OP == "and":
        result = x & y
    elif OP == "or":
        result = x | y
    elif OP == "xor":
        result = x ^ y
    elif OP == "not":
        result = ~x
    elif OP == "div" or OP == "rem":
        # The least integer over -1 would overflow.
        negates = (y == ~_zeros_like(y)) & x.dtype.is_int_signed()
        divisor = tl.where((y == 0) | negates, 1, y)
        if OP == "div":
            result = tl.where(y == 0, ~_zeros_like(x), tl.where(negates, -x, x // divisor))
        else:
            result = tl.where(y == 0, x, x % divisor)
    else:
        result = _shifted(OP, x, y.to(_integers(y.dtype, False)))
    return result


@triton.jit
def _shifted(OP: tl.constexpr, x: tl.tensor, places: tl.tensor) -> tl.tensor:
    LAST: tl.constexpr = x.dtype.primitive_bitwidth - 1
    within = tl.where(places > LAST, LAST, places)
    if OP == "shift_right_arithmetic":
        result = x.to(_integers(x.dtype, True)) >> within.to(_integers(x.dtype, True))
    elif OP == "shift_right_logical":
        result = tl.where(places > LAST, 0, x.to(places.dtype) >> within)
    else:
        tl.static_assert(OP == "shift_left")
        result = tl.where(places > LAST, 0, x.to(places.dtype) << within)
    return result
