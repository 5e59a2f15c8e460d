"""Arrays of shape [*batch, heads, rows, columns] that are broadcast along any axes without being expanded.

The device functions here, as in the modules that the attention kernels share, serve Triton and Gluon kernels alike.
"""

import itertools
import math
from typing import Any, NamedTuple

import jax
import triton
import triton.language as tl

# For each run of adjacent batch axes that an array has: the divisor, the modulus and the multiplier that give its
# share of the array's own batch index.
type BatchMap = tuple[tuple[int, int, int], ...]


def batch_map(own: tuple[int, ...], batch: tuple[int, ...]) -> BatchMap:
    axes = [axis for axis, size in enumerate(batch) if size != 1]
    runs = [list(run) for kept, run in itertools.groupby(axes, lambda axis: own[axis] != 1) if kept]
    terms = (
        (math.prod(batch[r[-1] + 1 :]), math.prod(own[r[0] : r[-1] + 1]), math.prod(own[r[-1] + 1 :])) for r in runs
    )
    # An idle term where there is none, so that a batch of one needs no cubin of its own.
    return tuple(terms) or ((1, 1, 1),)


class Strided(NamedTuple):
    base: Any
    batch: BatchMap
    # In units of `alignment` elements, which shows the compiler how wide its loads may be.
    batch_stride: int
    head_stride: int
    row_stride: int | None
    has_columns: tl.constexpr
    alignment: tl.constexpr


def strided(array: jax.Array, batch: tuple[int, ...]) -> Strided:
    heads, rows, columns = array.shape[-3:]
    alignment = math.gcd(columns, 8)
    row = columns // alignment
    return Strided(
        array,
        batch_map(array.shape[:-3], batch),
        heads * rows * row,
        rows * row if heads > 1 else 0,
        row if rows > 1 else None,
        tl.constexpr(columns > 1),
        tl.constexpr(alignment),
    )


@triton.jit
def divide(dividend: tl.tensor, divisor: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Quotient and remainder of numbers that are not negative, which takes fewer instructions."""
    quotient = (tl.cast(dividend, tl.uint32) // tl.cast(divisor, tl.uint32)).to(tl.int32)
    return quotient, dividend - quotient * divisor


@triton.jit
def own_batch(terms: tl.tuple, batch: tl.tensor) -> tl.tensor:
    index = 0
    for term in tl.static_range(len(terms)):
        index += divide(divide(batch, terms[term][0])[0], terms[term][1])[1] * terms[term][2]
    return index


@triton.jit
def address(array: Strided, batch: tl.tensor, head: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """The result does not have the shape of an index along which the array is broadcast."""
    offset = own_batch(array.batch, batch).to(tl.int64) * array.batch_stride
    pointer = array.base + (offset + tl.cast(head, tl.int64) * array.head_stride) * array.alignment
    if array.row_stride is not None:
        pointer += tl.cast(row, tl.int64) * (tl.cast(array.row_stride, tl.int64) * array.alignment)
    if array.has_columns:
        pointer += column
    return pointer
