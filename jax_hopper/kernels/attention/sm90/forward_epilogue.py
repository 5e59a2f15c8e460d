"""The forward kernel's epilogue: how a consumer writes its rows of a tile."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from jax_hopper.kernels.attention.sm90.operands import coordinates
from jax_hopper.kernels.sm90 import fragments, row_sums
from jax_hopper.kernels.sm90.aggregate import aggregate


@aggregate
class WorkTile:
    """One consumer's rows of a tile. No steps means that there are no more tiles."""

    batch: gl.tensor
    head: gl.tensor
    row: gl.tensor
    steps: gl.tensor
    scale: gl.tensor  # Its bits. Each row has its own if the queries were converted.


@aggregate
class Epilogue:
    arrays: gl.tuple  # Descriptors of the output and, if it is wanted, of its remainder.
    staging: gl.shared_memory_descriptor
    log_sums: gl.tensor
    shifts: gl.tensor
    max_logits: gl.tuple  # A pointer, if they are wanted.

    @gluon.jit
    def write_output(self, tile: WorkTile, CONSUMER: gl.constexpr, acc: gl.tuple, per_row: gl.tuple) -> None:
        normaliser, unmultiplied, gain = per_row
        factors: gl.tuple = (normaliser * gain,)
        if len(self.arrays) > 1:
            constant = row_sums.constant(self.staging.dtype).to(gl.float32)
            rounded = gl.convert_layout(gl.max(acc[1], 1), fragments.PER_ROW, assert_trivial=True)
            row_sum = rounded + constant * unmultiplied
            factors += (gl.where(row_sum == 0, 0.0, gl.fdiv(constant * gain, row_sum)),)
        self.write_columns(tile, CONSUMER, 0, acc[0], factors)

    @gluon.jit
    def write_columns(
        self, tile: WorkTile, CONSUMER: gl.constexpr, COLUMN: gl.constexpr, acc: gl.tensor, factors: gl.tuple
    ) -> None:
        if acc.shape[1] > self.staging.shape[2]:
            left, right = fragments.halves(acc)
            self.write_columns(tile, CONSUMER, COLUMN, left, factors)
            self.write_columns(tile, CONSUMER, COLUMN + left.shape[1], right, factors)
        else:
            staging = self.staging.index(CONSUMER)
            place = (tile.batch, tile.head) + coordinates(self.arrays[0], tile.row) + (COLUMN,)
            output = (acc * fragments.along_rows(factors[0], acc)).to(staging.dtype)
            _store(self.arrays[0], place, staging, output)
            if len(self.arrays) > 1:
                remainder = gl.fma(acc, fragments.along_rows(factors[1], acc), -output.to(gl.float32))
                _store(self.arrays[1], place, staging.reinterpret(self.arrays[1].dtype), remainder)

    @gluon.jit
    def write_statistics(self, tile: WorkTile, log_sum: gl.tensor, shift: gl.tensor, largest: gl.tuple) -> None:
        shape, place = self.arrays[0].shape, coordinates(self.arrays[0], tile.row + fragments.rows())
        batch_head = tile.batch.to(gl.int64) * shape[1] + tile.head
        exists = (place[0] < shape[2]) & (tile.steps > 0)
        if len(place) > 1:
            batch_head, exists = batch_head * shape[3] + place[1], exists & (place[1] < shape[3])
        places = batch_head * shape[2] + place[0]
        gl.store(self.log_sums + places, log_sum, exists)
        gl.store(self.shifts + places, shift, exists)
        if len(largest) > 0:
            gl.store(self.max_logits[0] + places, gl.max(largest[0], 1), exists)


@gluon.jit
def _store(
    array: tma.tensor_descriptor, place: gl.tuple, staging: gl.shared_memory_descriptor, tile: gl.tensor
) -> None:
    rounded = tile.to(staging.dtype)
    tma.store_wait(0)
    staging.store(rounded)
    fence_async_shared()
    tma.async_store(array, place, staging)
