"""The kernel. Each block computes one tile."""

from typing import NamedTuple

import triton
import triton.language as tl

from jax_hopper.kernels.matmul import epilogue, plan
from jax_hopper.kernels.matmul.epilogue import Epilogue
from jax_hopper.kernels.matmul.plan import Plan
from jax_hopper.kernels.strided import Strided, address


class Operand(NamedTuple):
    array: Strided
    columns: int  # In units of the array's alignment.
    depth_first: tl.constexpr


@triton.jit
def _load(
    operand: Operand, matrix: tl.tuple, across: tl.tensor, across_stop: tl.tensor, along: tl.tensor, stop: tl.tensor
) -> tl.tensor:
    """A tile of `across` by `along` the depth. Only a ragged axis stops early, and that is never the last."""
    if operand.depth_first:
        rows, row_stop, columns = along[:, None], stop, across[None, :]
    else:
        rows, row_stop, columns = across[:, None], across_stop, along[None, :]
    exist = (rows < row_stop) & (columns < operand.columns * operand.array.alignment)
    pointers = address(operand.array, matrix[0], matrix[1], rows, columns) + tl.zeros(exist.shape, tl.int32)
    tile = tl.load(pointers, exist, 0.0)
    return tl.trans(tile) if operand.depth_first else tile


@triton.jit
def _run(first: tl.tensor, LENGTH: tl.constexpr, IS_ALIGNED: tl.constexpr) -> tl.tensor:
    """Rounding shows the compiler an alignment that `first` has already, so that it widens loads."""
    return (first // LENGTH * LENGTH if IS_ALIGNED else first) + tl.arange(0, LENGTH)


@triton.jit
def portable_matmul(
    left: Operand,
    right: Operand,
    up: Operand,
    order: Plan,
    finish: Epilogue,
    width: int,
    result: tl.tensor,
    argument: tl.tensor,
    up_sums: tl.tensor,
    TILES: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """`width` is the result's, in units of `ALIGNMENT`."""
    tile = plan.locate(order, tl.program_id(0), TILES.rows, TILES.columns)
    if tile.row < tile.row_stop:
        rows = _run(tile.row, TILES.rows, order.row_groups is None)
        columns = _run(tile.column, TILES.columns, True)
        sums = tl.zeros([TILES.rows, TILES.columns], tl.float32)
        more_sums = tl.zeros([TILES.rows, TILES.columns], tl.float32)
        for start in range(tile.start, tile.stop, TILES.step):
            along = _run(start, TILES.step, order.depth_groups is None)
            own = _load(left, (tile.batch, 0), rows, tile.row_stop, along, tile.stop)
            other = _load(right, (tile.batch, tile.group), columns, width * ALIGNMENT, along, tile.stop)
            sums = tl.dot(own, tl.trans(other), sums, input_precision=PRECISION)
            if up is not None:
                other = _load(up, (tile.batch, tile.group), columns, width * ALIGNMENT, along, tile.stop)
                more_sums = tl.dot(own, tl.trans(other), more_sums, input_precision=PRECISION)

        rows, columns = rows[:, None], columns[None, :]
        sums = epilogue.with_terms(finish, sums, epilogue.load_terms(finish, tile.batch, rows, columns))
        activated = epilogue.activate(finish, sums)
        if up is not None:
            activated *= more_sums
        matrix = tile.batch.to(tl.int64) * order.parts + tile.part
        offsets = (matrix * order.rows + rows) * width * ALIGNMENT + columns
        exist = (rows < tile.row_stop) & (columns < width * ALIGNMENT)
        tl.store(result + offsets, activated.to(result.dtype.element_ty), exist)
        if argument is not None:
            tl.store(argument + offsets, sums.to(result.dtype.element_ty), exist)
        if up_sums is not None:
            tl.store(up_sums + offsets, more_sums.to(result.dtype.element_ty), exist)
