"""Scales, bias and activations, as both kernels apply them to a tile of float32 sums."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jax_hopper.kernels import assembly
from jax_hopper.kernels.matmul.problem import HALF_TYPES, TERMS, WRITTEN_TYPES, Inputs, Problem, finish
from jax_hopper.kernels.strided import Strided, address, strided

_LOG2E = tl.constexpr(math.log2(math.e))
_GELU_SLOPE = tl.constexpr(math.sqrt(2 / math.pi))
_GELU_CUBE = tl.constexpr(0.044715)


class Term(NamedTuple):
    """For each matrix a number, or one for each row, or one for each column."""

    array: Strided
    last: int
    axis: tl.constexpr  # Along which it varies, or None.


class Epilogue(NamedTuple):
    terms: tuple[Term | None, ...]  # In the order of `TERMS`.
    activation: tl.constexpr
    # Whether to use the GPU's own tanh, which halves the cost of GELU and is good enough for a 16-bit result.
    quick: tl.constexpr


def in_parts(problem: Problem, parts: int, launch: Callable[[Problem], dict[str, jax.Array]]) -> dict[str, jax.Array]:
    """With the depth in several parts, or a term as large as the result, XLA finishes the kernel's bare sums."""
    inputs = problem.inputs
    if parts == 1 and all(1 in x.shape[-2:] for name, x in inputs.given().items() if name in TERMS):
        return launch(problem)
    bare = dataclasses.replace(
        problem,
        inputs=Inputs(inputs.left, inputs.right),
        shape=(*problem.batch, parts, *problem.shape[-2:]),
        dtype=jnp.dtype(jnp.float32),
        activation=None,
        keeps=False,
    )
    results = finish(inputs, problem.activation, launch(bare)["result"].sum(-3, keepdims=True))
    return {name: results[name].astype(problem.dtype) for name in problem.written}


def describe(problem: Problem) -> Epilogue:
    def term(array: jax.Array | None) -> Term | None:
        if array is None:
            return None
        rows, columns = array.shape[-2:]
        readable = array if array.dtype in WRITTEN_TYPES else array.astype(jnp.float32)
        values = strided(readable.reshape(*array.shape[:-2], 1, rows * columns), problem.batch)
        return Term(values, rows * columns - 1, tl.constexpr(0 if rows > 1 else 1 if columns > 1 else None))

    terms = tuple(term(getattr(problem.inputs, name)) for name in TERMS)
    quick = assembly.IS_AVAILABLE.value and problem.activation == "gelu" and problem.dtype in HALF_TYPES
    return Epilogue(terms, tl.constexpr(problem.activation), tl.constexpr(quick))


@triton.jit
def load_terms(epilogue: Epilogue, batch: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tuple:
    """Each has the shape of the index that it varies with. Apart from `with_terms`, so as to run beside the product."""
    values: tl.tuple = ()
    for index in tl.static_range(len(epilogue.terms)):
        values += (_load(epilogue.terms[index], batch, rows, columns),)
    return values


@triton.jit
def _load(term: Term, batch: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    value = 0.0
    if term is not None:
        value = tl.load(address(term.array, batch, 0, 0, tl.minimum(rows if term.axis == 0 else columns, term.last)))
    return value


@triton.jit
def with_terms(epilogue: Epilogue, sums: tl.tensor, values: tl.tuple) -> tl.tensor:
    if epilogue.terms[0] is not None:
        sums *= values[0].to(tl.float32)
    if epilogue.terms[1] is not None:
        sums *= values[1].to(tl.float32)
    if epilogue.terms[2] is not None:
        sums += values[2].to(tl.float32)
    return sums


@triton.jit
def _over_one_plus_exp2(x: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """Unlike a form with `tanh`, this keeps its relative accuracy where the result is small."""
    divisor = 1.0 + tl.exp2(exponent)
    if assembly.IS_AVAILABLE:
        # One instruction, where a division takes five.
        x *= tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [divisor], tl.float32, True, pack=1)
    else:
        x /= divisor
    return x


@triton.jit
def activate(epilogue: Epilogue, x: tl.tensor) -> tl.tensor:
    if epilogue.activation == "relu":
        x = tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)
    elif epilogue.activation == "silu":
        x = _over_one_plus_exp2(x, x * -_LOG2E)
    elif epilogue.quick:
        inner = x * (_GELU_SLOPE + _GELU_SLOPE * _GELU_CUBE * (x * x))
        half = 0.5 * x
        x = half + half * assembly.quick_tanh(inner)
    elif epilogue.activation == "gelu":
        SLOPE: tl.constexpr = -2 * _LOG2E * _GELU_SLOPE
        x = _over_one_plus_exp2(x, x * (SLOPE + SLOPE * _GELU_CUBE * (x * x)))
    elif epilogue.activation == "gelu_exact":
        half = 0.5 * x
        x = half + half * tl.erf(x * 0.5**0.5)
    return x
