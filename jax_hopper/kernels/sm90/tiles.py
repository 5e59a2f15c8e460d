"""Tiles in shared memory that both TMA and `wgmma` can address."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import CachePolicy, FractionalEvictionPolicy

from jax_hopper.kernels.sm90.aggregate import aggregate

# For a load that must not push anything of more use out of L2.
READ_ONCE = gl.constexpr(CachePolicy(l2=FractionalEvictionPolicy("evict_first", 1.0)))


@aggregate
class SplitTile:
    """A tile, or a stack of them, whose width is no power of two. No slice of columns may span its two parts."""

    left: gl.shared_memory_descriptor
    right: gl.shared_memory_descriptor
    shape: gl.constexpr
    dtype: gl.constexpr

    @gluon.jit
    def of(left: gl.shared_memory_descriptor, right: gl.shared_memory_descriptor) -> "SplitTile":
        return SplitTile(left, right, _side_by_side(left.shape, right.shape), left.dtype)

    @gluon.jit
    def index(self, index: gl.tensor) -> "SplitTile":
        return SplitTile.of(self.left.index(index), self.right.index(index))

    @gluon.jit
    def reinterpret(self, DTYPE: gl.constexpr) -> "SplitTile":
        return SplitTile.of(self.left.reinterpret(DTYPE), self.right.reinterpret(DTYPE))

    @gluon.jit
    def slice(self, START: gl.constexpr, LENGTH: gl.constexpr, AXIS: gl.constexpr) -> "Tile":
        if AXIS == 0:
            return SplitTile.of(self.left.slice(START, LENGTH, 0), self.right.slice(START, LENGTH, 0))
        elif START < self.left.shape[1]:
            return self.left.slice(START, LENGTH, 1)
        else:
            return self.right.slice(START - self.left.shape[1], LENGTH, 1)


type Tile = gl.shared_memory_descriptor | SplitTile


@gluon.constexpr_function
def _side_by_side(left: list[int], right: list[int]) -> tuple[int, ...]:
    return (*left[:-1], left[-1] + right[-1])


@gluon.jit
def parts(tile: "Tile") -> gl.tuple:
    """Those that are contiguous."""
    if isinstance(tile, SplitTile):
        return tile.left, tile.right
    else:
        return (tile,)


@gluon.jit
def allocate_tiles(
    DTYPE: gl.constexpr, COUNT: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr, BOX: gl.constexpr = 128
) -> "Tile":
    """A box has at most `BOX` columns, and at most the 128 bytes of a swizzled row."""
    LAST: gl.constexpr = COLUMNS & -COLUMNS
    if LAST == COLUMNS:
        LAYOUT: gl.constexpr = gl.NVMMASharedLayout.get_default_for([ROWS, min(COLUMNS, BOX)], DTYPE)
        return gl.allocate_shared_memory(DTYPE, [COUNT, ROWS, COLUMNS], LAYOUT)
    else:
        return SplitTile.of(
            allocate_tiles(DTYPE, COUNT, ROWS, COLUMNS - LAST, BOX), allocate_tiles(DTYPE, COUNT, ROWS, LAST, BOX)
        )
