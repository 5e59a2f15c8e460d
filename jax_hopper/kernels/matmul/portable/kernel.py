"""The kernel. Each CTA computes one tile."""

from typing import NamedTuple

import triton
import triton.language as tl

from jax_hopper.kernels.common.strided import Strided, address
from jax_hopper.kernels.matmul import epilogue, tile_scheduler
from jax_hopper.kernels.matmul.epilogue import Epilogue
from jax_hopper.kernels.matmul.tile_scheduler import Schedule


class Matrix(NamedTuple):
    array: Strided
    columns: int  # In units of the array's alignment.
    k_first: tl.constexpr


@triton.jit
def _load(
    operand: Matrix, matrix: tl.tuple, across: tl.tensor, across_stop: tl.tensor, along: tl.tensor, stop: tl.tensor
) -> tl.tensor:
    """A tile that is `across` M or N, and `along` K. Only a ragged axis stops early, and that is never the last."""
    if operand.k_first:
        rows, row_stop, columns = along[:, None], stop, across[None, :]
    else:
        rows, row_stop, columns = across[:, None], across_stop, along[None, :]
    exist = (rows < row_stop) & (columns < operand.columns * operand.array.alignment)
    pointers = address(operand.array, matrix[0], matrix[1], rows, columns) + tl.zeros(exist.shape, tl.int32)
    tile = tl.load(pointers, exist, 0.0)
    return tl.trans(tile) if operand.k_first else tile


@triton.jit
def _run(first: tl.tensor, LENGTH: tl.constexpr, IS_ALIGNED: tl.constexpr) -> tl.tensor:
    """Rounding shows the compiler an alignment that `first` has already, so that it widens loads."""
    return (first // LENGTH * LENGTH if IS_ALIGNED else first) + tl.arange(0, LENGTH)


@triton.jit
def portable_matmul(
    lhs: Matrix,
    rhs: Matrix,
    up: Matrix,
    schedule: Schedule,
    epilogue_params: Epilogue,
    width: int,
    up_start: int,
    result: tl.tensor,
    preactivation: tl.tensor,
    up_sums: tl.tensor,
    CONFIG: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """`width` is the result's, and `up_start` is the first column of `up`. Both are in units of `ALIGNMENT`."""
    tile = tile_scheduler.locate(schedule, tl.program_id(0), CONFIG.block_m, CONFIG.block_n)
    if tile.row < tile.row_stop:
        rows = _run(tile.row, CONFIG.block_m, schedule.row_groups is None)
        columns = _run(tile.column, CONFIG.block_n, True)
        acc = tl.zeros([CONFIG.block_m, CONFIG.block_n], tl.float32)
        up_acc = tl.zeros([CONFIG.block_m, CONFIG.block_n], tl.float32)
        for start in range(tile.start, tile.stop, CONFIG.block_k):
            along = _run(start, CONFIG.block_k, schedule.k_groups is None)
            own = _load(lhs, (tile.batch, 0), rows, tile.row_stop, along, tile.stop)
            other = _load(rhs, (tile.batch, tile.group), columns, width * ALIGNMENT, along, tile.stop)
            acc = tl.dot(own, tl.trans(other), acc, input_precision=PRECISION)
            if up is not None:
                first = up_start * ALIGNMENT
                other = _load(
                    up, (tile.batch, tile.group), first + columns, first + width * ALIGNMENT, along, tile.stop
                )
                up_acc = tl.dot(own, tl.trans(other), up_acc, input_precision=PRECISION)

        rows, columns = rows[:, None], columns[None, :]
        operands = epilogue.load_operands(epilogue_params, tile.batch, rows, columns)
        acc = epilogue.scale_and_add(epilogue_params, acc, operands)
        activated = epilogue.activate(epilogue_params, (acc,) if up is None else (acc, up_acc))
        matrix = tile.batch.to(tl.int64) * schedule.splits + tile.split
        offsets = (matrix * schedule.rows + rows) * width * ALIGNMENT + columns
        exist = (rows < tile.row_stop) & (columns < width * ALIGNMENT)
        tl.store(result + offsets, activated.to(result.dtype.element_ty), exist)
        if preactivation is not None:
            tl.store(preactivation + offsets, acc.to(result.dtype.element_ty), exist)
        if up_sums is not None:
            tl.store(up_sums + offsets, up_acc.to(result.dtype.element_ty), exist)
