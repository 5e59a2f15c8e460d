"""The operands of a `score_mod` or a `mask_mod`, in the form that kernels read."""

from typing import NamedTuple

import jax
import triton
import triton.language as tl

from jax_hopper.kernels.attention.lookups import look_up, per_position
from jax_hopper.kernels.common import scalar
from jax_hopper.kernels.common.strided import Strided, address, strided
from jax_hopper.spec.attention.params import Inputs, Mod, axes_of
from jax_hopper.spec.scalar.program import Program


class Operand(NamedTuple):
    array: Strided | None
    axis: tl.constexpr


class Function(NamedTuple):
    operands: tuple[Operand, ...]
    value: tl.constexpr
    slope: tl.constexpr | None  # By the score, unless that is 1.
    # All that a `score_mod` adds to the score. It then serves as the bias, which spares an addition for each pair.
    term: tl.constexpr | None


def operand_of(name: str, array: jax.Array, batch: tuple[int, ...]) -> Operand:
    axis, length = axes_of(name)[-1], array.shape[-1]
    is_whole = axis == "entries" or length == 1
    described = strided(array[..., None, :], batch) if is_whole else per_position(array, length, batch)
    return Operand(described, tl.constexpr(axis))


def function_of(mod: Mod | None, inputs: Inputs, batch: tuple[int, ...]) -> Function | None:
    if mod is None:
        return None
    operands = tuple(operand_of(name, inputs.given()[name], batch) for name in mod.operands)
    assert isinstance(mod.value, Program)
    programs = mod.value, mod.slope, mod.value.addend() if mod.is_additive and inputs.bias is None else None
    return Function(operands, *(program and tl.constexpr(program) for program in programs))


def loaded_bytes(mod: Mod | None, inputs: Inputs) -> tuple[int, int]:
    """For each pair, and for each position. Triton may stage both in shared memory."""
    sizes = {name: max(inputs.given()[name].dtype.itemsize, 4) for name in (mod.operands if mod else ())}
    by_pair = sum(size for name, size in sizes.items() if "entries" in axes_of(name))
    return by_pair, sum(sizes.values()) - by_pair


@triton.jit
def read(operand: Operand, place: tl.tuple) -> tl.tensor:
    """`place` is the batch, the head, the queries and the keys. A table gives a pointer."""
    batch, head, queries, keys = place
    if operand.axis == "entries":
        return address(operand.array, batch, head, 0, 0)
    else:
        return look_up(operand.array, batch, head, queries if operand.axis == "queries" else keys)


@triton.jit
def arguments(function: Function, place: tl.tuple) -> tl.tuple:
    values: tl.tuple = ()
    for index in tl.static_range(len(function.operands)):
        values += (read(function.operands[index], place),)
    return values


@triton.jit
def term_of(function: Function, operands: tl.tuple) -> tl.tensor:
    return scalar.evaluate(function.term, (0.0,) + operands)


@triton.jit
def applied(function: Function, operands: tl.tuple, scores: tl.tensor) -> tl.tensor:
    """Of a `score_mod`. The scores already hold any `term`."""
    if function.term is None:
        return tl.broadcast(scalar.evaluate(function.value, (scores,) + operands), scores)[0]
    else:
        return scores


@triton.jit
def times_slope(
    function: Function, operands: tl.tuple, unmodified: tl.tensor, weights: tl.tensor, x: tl.tensor
) -> tl.tensor:
    """The slope may be NaN where a pair is hidden."""
    return tl.where(weights == 0, 0.0, x * scalar.evaluate(function.slope, (unmodified,) + operands))


@triton.jit
def shows(function: Function, place: tl.tuple) -> tl.tensor:
    """Of a `mask_mod`."""
    return scalar.evaluate(function.value, arguments(function, place))
