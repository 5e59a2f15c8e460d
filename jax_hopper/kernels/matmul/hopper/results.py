"""How a warpgroup finishes half of a tile's sums, and stores them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from jax_hopper.kernels.hopper import fragments
from jax_hopper.kernels.hopper.aggregate import aggregate
from jax_hopper.kernels.matmul import epilogue
from jax_hopper.kernels.matmul.hopper import matrices
from jax_hopper.kernels.matmul.hopper.pipe import Place


@aggregate
class Results:
    descriptors: gl.tuple  # Of the result, and of whatever is kept for the gradient.
    staging: gl.shared_memory_descriptor
    finish: gl.tuple
    columns: gl.constexpr  # Of sums in a half.
    is_gated: gl.constexpr

    @gluon.jit
    def load_terms(self, place: Place, HALF: gl.constexpr) -> gl.tuple:
        """Each thread loads one column's, since all of its own would not fit in registers while it waits."""
        columns = place.column + HALF * self.columns + gl.arange(0, self.columns, gl.BlockedLayout([1], [32], [4], [0]))
        return epilogue.load_terms(self.finish, place.batch, place.row + fragments.rows(), columns)

    @gluon.jit
    def write(self, place: Place, HALF: gl.constexpr, sums: gl.tensor, terms: gl.tuple) -> None:
        if self.is_gated:
            argument, up_sums = fragments.halves(sums)
            tiles: gl.tuple = (epilogue.activate(self.finish, argument) * up_sums, argument, up_sums)
        else:
            argument = epilogue.with_terms(self.finish, sums, self._spread(terms, sums))
            tiles = (epilogue.activate(self.finish, argument), argument)
        for index in gl.static_range(len(self.descriptors)):
            self._store(self.descriptors[index], place, HALF * argument.shape[1], tiles[index])

    @gluon.jit
    def _spread(self, terms: gl.tuple, sums: gl.tensor) -> gl.tuple:
        spread: gl.tuple = ()
        for index in gl.static_range(len(terms)):
            value = terms[index].to(gl.float32)
            if len(value.shape) == 0:
                spread += (value,)
            elif self.finish.terms[index].axis == 0:
                spread += (fragments.along_rows(value, sums),)
            else:
                spread += (gl.convert_layout(value, gl.SliceLayout(0, sums.type.layout))[None, :],)
        return spread

    @gluon.jit
    def _store(self, target: tma.tensor_descriptor, place: Place, COLUMN: gl.constexpr, tile: gl.tensor) -> None:
        if tile.shape[1] > self.staging.shape[1]:
            left, right = fragments.halves(tile)
            self._store(target, place, COLUMN, left)
            self._store(target, place, COLUMN + left.shape[1], right)
        else:
            BOX: gl.constexpr = target.block_shape[-1]
            staging, rounded = self.staging.slice(0, tile.shape[1], 1), tile.to(self.staging.dtype)
            tma.store_wait(0)
            staging.store(rounded)
            fence_async_shared()
            for box in gl.static_range(0, tile.shape[1], BOX):
                at = matrices.coordinates(target, place.origin, place.row, place.column + COLUMN + box)
                tma.async_store(target, at, staging.slice(box, BOX, 1))
