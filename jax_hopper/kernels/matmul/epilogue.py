"""Scales, bias and activations, as both kernels apply them to a tile of float32 sums."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jax_hopper.kernels.common import intrinsics, scalar
from jax_hopper.kernels.common.elementary import over_one_plus_exp2
from jax_hopper.kernels.common.strided import Strided, address, strided
from jax_hopper.spec.matmul.params import EPILOGUE_OPERANDS, HALF_TYPES, WRITTEN_TYPES, MatmulSpec, finish
from jax_hopper.spec.scalar.function import ScalarFunction

_LOG2E = tl.constexpr(math.log2(math.e))
_GELU_SLOPE = tl.constexpr(math.sqrt(2 / math.pi))
_GELU_CUBE = tl.constexpr(0.044715)
_NORMAL_PEAK = tl.constexpr(1 / math.sqrt(2 * math.pi))


class EpilogueOperand(NamedTuple):
    """For each matrix a number, or one for each row, or one for each column."""

    array: Strided
    last: int
    axis: tl.constexpr  # Along which it varies, or None.


class Epilogue(NamedTuple):
    operands: tuple[EpilogueOperand | None, ...]  # In the order of `EPILOGUE_OPERANDS`.
    activation: tl.constexpr  # A name, or None.
    programs: tuple[tl.constexpr, ...]  # Of an activation that is a function, and then of its slopes.
    # Whether to use the GPU's own tanh, which halves the cost of GELU and is good enough for a 16-bit result.
    quick: tl.constexpr


def with_split_k(
    spec: MatmulSpec, splits: int, launch: Callable[[MatmulSpec], dict[str, jax.Array]]
) -> dict[str, jax.Array]:
    """With K in several splits, or an epilogue operand as large as the result, XLA applies the epilogue."""
    inputs = spec.inputs
    if splits > 1 and not spec.can_split_k:
        raise ValueError(f"The K of a gated or ragged product, or of a loss's, cannot be split, got split_k={splits}.")
    if splits == 1 and all(1 in x.shape[-2:] for name, x in inputs.given().items() if name in EPILOGUE_OPERANDS):
        return launch(spec)
    bare = dataclasses.replace(
        spec,
        inputs=inputs.bare(),
        shape=(*spec.batch, splits, *spec.shape[-2:]),
        dtype=jnp.dtype(jnp.float32),
        activation=None,
        saves_preactivation=False,
    )
    results = finish(inputs, spec.activation, launch(bare)["result"].sum(-3, keepdims=True))
    return {name: results[name].astype(spec.dtype) for name in spec.written}


def make_epilogue(spec: MatmulSpec) -> Epilogue:
    def operand(array: jax.Array | None) -> EpilogueOperand | None:
        if array is None:
            return None
        (rows, columns), batch = array.shape[-2:], spec.batch
        if spec.ragged:
            # Groups stand for the batch, after an entry of zeros for the rows that are in none.
            array, batch = jnp.pad(array, [(1, 0), (0, 0), (0, 0)])[:, None], (len(array) + 1,)
        readable = array if array.dtype in WRITTEN_TYPES else array.astype(jnp.float32)
        values = strided(readable.reshape(*array.shape[:-2], 1, rows * columns), batch)
        return EpilogueOperand(values, rows * columns - 1, tl.constexpr(0 if rows > 1 else 1 if columns > 1 else None))

    operands, name = tuple(operand(getattr(spec.inputs, name)) for name in EPILOGUE_OPERANDS), spec.activation
    programs: tuple[tl.constexpr, ...] = ()
    if isinstance(spec.activation, ScalarFunction):
        name, programs = None, tuple(map(tl.constexpr, (spec.activation.value, *spec.activation.slopes)))
    quick = intrinsics.IS_AVAILABLE.value and name == "gelu" and spec.dtype in HALF_TYPES
    return Epilogue(operands, tl.constexpr(name), programs, tl.constexpr(quick))


@triton.jit
def load_operands(epilogue: Epilogue, batch: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tuple:
    """Each has the shape of the index that it varies with. They are loaded early, beside the product."""
    values: tl.tuple = ()
    for index in tl.static_range(len(epilogue.operands)):
        values += (_load(epilogue.operands[index], batch, rows, columns),)
    return values


@triton.jit
def _load(operand: EpilogueOperand, batch: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    value = 0.0
    if operand is not None:
        index = tl.minimum(rows if operand.axis == 0 else columns, operand.last)
        value = tl.load(address(operand.array, batch, 0, 0, index))
    return value


@triton.jit
def scale_and_add(epilogue: Epilogue, sums: tl.tensor, values: tl.tuple) -> tl.tensor:
    if epilogue.operands[0] is not None:
        sums *= values[0].to(tl.float32)
    if epilogue.operands[1] is not None:
        sums *= values[1].to(tl.float32)
    if epilogue.operands[2] is not None:
        sums += values[2].to(tl.float32)
    return sums


@triton.jit
def activate(epilogue: Epilogue, sums: tl.tuple) -> tl.tensor:
    """`sums` are the pre-activation, and any product with `up`."""
    if len(epilogue.programs) > 0:
        value = tl.broadcast(scalar.evaluate(epilogue.programs[0], sums), sums[0])[0]
    else:
        value = _named(epilogue, sums[0])
        if len(sums) > 1:
            value *= sums[1]
    return value


@triton.jit
def with_slopes(epilogue: Epilogue, sums: tl.tuple) -> tuple[tl.tensor, tl.tuple]:
    """As `activate`, with its derivative by each of the sums."""
    if len(epilogue.programs) > 0:
        value = activate(epilogue, sums)
        slopes: tl.tuple = ()
        for index in tl.static_range(len(sums)):
            slopes += (scalar.evaluate(epilogue.programs[1 + index], sums),)
    else:
        value, slope = _named_with_slope(epilogue, sums[0])
        slopes = (slope,)
        if len(sums) > 1:
            value, slopes = value * sums[1], (slope * sums[1], value)
    return value, slopes


@triton.jit
def _named_with_slope(epilogue: Epilogue, x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each activation is `x` times a function that rises from 0 to 1."""
    if epilogue.activation == "relu":
        value, slope = _named(epilogue, x), tl.where(x > 0, 1.0, 0.0)
    elif epilogue.activation == "gelu_exact":
        share = 0.5 + 0.5 * tl.erf(x * 0.5**0.5)
        value, slope = x * share, share + x * _NORMAL_PEAK * tl.exp2(x * x * (-0.5 * _LOG2E))
    else:
        logit, rise = x, 1.0
        if epilogue.activation == "gelu":
            cubic = 2 * _GELU_SLOPE * _GELU_CUBE * (x * x)
            logit, rise = x * (2 * _GELU_SLOPE + cubic), 2 * _GELU_SLOPE + 3 * cubic
        share = over_one_plus_exp2(1.0, logit * -_LOG2E)
        value = x * share
        slope = share + value * (1.0 - share) * rise
    return value, slope


@triton.jit
def _named(epilogue: Epilogue, x: tl.tensor) -> tl.tensor:
    if epilogue.activation == "relu":
        x = tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)
    elif epilogue.activation == "silu":
        x = over_one_plus_exp2(x, x * -_LOG2E)
    elif epilogue.quick:
        inner = x * (_GELU_SLOPE + _GELU_SLOPE * _GELU_CUBE * (x * x))
        half = 0.5 * x
        x = half + half * intrinsics.quick_tanh(inner)
    elif epilogue.activation == "gelu":
        SLOPE: tl.constexpr = -2 * _LOG2E * _GELU_SLOPE
        x = over_one_plus_exp2(x, x * (SLOPE + SLOPE * _GELU_CUBE * (x * x)))
    elif epilogue.activation == "gelu_exact":
        half = 0.5 * x
        x = half + half * tl.erf(x * 0.5**0.5)
    return x
