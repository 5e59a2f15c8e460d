"""A consumer's epilogue for half of a tile, and its stores."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from jax_hopper.kernels.matmul import epilogue
from jax_hopper.kernels.matmul.sm90 import descriptors, indexed
from jax_hopper.kernels.matmul.sm90.stages import OutputTile
from jax_hopper.kernels.sm90 import fragments
from jax_hopper.kernels.sm90.aggregate import aggregate


@aggregate
class Stores:
    # For the result, and then whatever is kept for the gradient: descriptors, and after them pointers for a scatter.
    targets: gl.tuple
    scattered: gl.tuple
    order: gl.tuple  # Of a scatter, if there is one.
    staging: gl.tuple  # A buffer, if there are descriptors.
    epilogue_params: gl.tuple
    columns: gl.constexpr  # Of sums in a half.
    is_gated: gl.constexpr
    adds: gl.constexpr  # To what the target holds.

    @gluon.jit
    def allocate_staging(targets: gl.tuple) -> gl.tuple:
        if len(targets) == 0:
            return ()
        else:
            BOX: gl.constexpr = targets[0].layout
            SHAPE: gl.constexpr = [descriptors.BOX_ROWS, descriptors.STAGED_BOXES * targets[0].block_shape[-1]]
            LAYOUT: gl.constexpr = gl.NVMMASharedLayout(BOX.swizzle_byte_width, BOX.element_bitwidth)
            return (gl.allocate_shared_memory(targets[0].dtype, SHAPE, LAYOUT),)

    @gluon.jit
    def prefetch(self) -> None:
        """Brings the result's descriptor into TMA's cache, by a store that lies past the last matrix."""
        tma.async_store(self.targets[0], (2**30, 0, 0), self.staging[0].slice(0, self.targets[0].block_shape[-1], 1))

    @gluon.jit
    def load_operands(self, out: OutputTile, HALF: gl.constexpr) -> gl.tuple:
        """Each thread loads one column's, since all of its own would not fit in registers while it waits."""
        first = (2 * out.column if self.is_gated else out.column) + HALF * self.columns
        columns = first + gl.arange(0, self.columns, gl.BlockedLayout([1], [32], [4], [0]))
        operands = epilogue.load_operands(self.epilogue_params, out.batch, out.row + fragments.rows(), columns)
        return (operands, [indexed.places(order, out) for order in self.order])

    @gluon.jit
    def write(self, out: OutputTile, HALF: gl.constexpr, sums: gl.tensor, operands: gl.tuple) -> None:
        sums = epilogue.scale_and_add(self.epilogue_params, sums, self._spread(operands[0], sums))
        parts = fragments.halves(sums) if self.is_gated else (sums,)
        tiles = (epilogue.activate(self.epilogue_params, parts),) + parts
        for index in gl.static_range(len(self.targets)):
            self._store(self.targets[index], out, HALF * parts[0].shape[1], tiles[index])
        for index in gl.static_range(len(self.scattered)):
            column, tile = out.column + HALF * parts[0].shape[1], tiles[len(self.targets) + index]
            indexed.scatter(self.scattered[index], self.order[0], operands[1][0], column, tile)

    @gluon.jit
    def _spread(self, operands: gl.tuple, sums: gl.tensor) -> gl.tuple:
        spread: gl.tuple = ()
        for index in gl.static_range(len(operands)):
            value = operands[index].to(gl.float32)
            if len(value.shape) == 0:
                spread += (value,)
            elif self.epilogue_params.operands[index].axis == 0:
                spread += (fragments.along_rows(value, sums),)
            else:
                spread += (gl.convert_layout(value, gl.SliceLayout(0, sums.type.layout))[None, :],)
        return spread

    @gluon.jit
    def _store(self, target: tma.tensor_descriptor, out: OutputTile, COLUMN: gl.constexpr, tile: gl.tensor) -> None:
        if tile.shape[1] > self.staging[0].shape[1]:
            left, right = fragments.halves(tile)
            self._store(target, out, COLUMN, left)
            self._store(target, out, COLUMN + left.shape[1], right)
        else:
            BOX: gl.constexpr = target.block_shape[-1]
            staging, rounded = self.staging[0].slice(0, tile.shape[1], 1), tile.to(self.staging[0].dtype)
            tma.store_wait(0)
            staging.store(rounded)
            fence_async_shared()
            for box in gl.static_range(0, tile.shape[1], BOX):
                at = descriptors.coordinates(target, out.origin, out.row, out.column + COLUMN + box)
                if self.adds:
                    tma.async_atomic_add(target, at, staging.slice(box, BOX, 1))
                else:
                    tma.async_store(target, at, staging.slice(box, BOX, 1))
