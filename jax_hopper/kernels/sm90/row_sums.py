"""A product that also sums the rows of `lhs`, exactly as they were rounded.

`rhs` gets eight more columns, all of one constant. A `wgmma` finds each box of columns one stride after the
last, so the stride of the last box is pointed at a small tile of constants. Gluon cannot say that. A second product for
the sums alone takes four times as long, and adding them up in registers longer still.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from jax_hopper.kernels.sm90 import fragments, wgmma
from jax_hopper.kernels.sm90.tiles import allocate_tiles

COLUMNS = gl.constexpr(8)
_WIDEST_BOX = gl.constexpr(64)


@gluon.jit
def constant(DTYPE: gl.constexpr) -> gl.tensor:
    """Tensor cores truncate as they add. This has as many bits as any other column, unlike 1, and so loses as much."""
    return gl.to_tensor(4 / 3).to(DTYPE)


@gluon.jit
def allocate_constants(DTYPE: gl.constexpr, WIDTH: gl.constexpr) -> gl.shared_memory_descriptor:
    """For an `rhs` of `WIDTH` columns."""
    BOX: gl.constexpr = min(WIDTH, _WIDEST_BOX)
    tile = allocate_tiles(DTYPE, 1, wgmma.K, BOX).index(0)
    tile.store(gl.full([wgmma.K, BOX], constant(DTYPE), DTYPE, gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0])))
    fence_async_shared()
    return tile


@gluon.jit
def start_product(
    words: gl.tensor,
    rhs: gl.shared_memory_descriptor,
    constants: gl.shared_memory_descriptor,
    product: gl.tensor,
    sums: gl.tensor,
    has_begun: gl.tensor,
) -> tuple[gl.tensor, gl.tensor]:
    """As an asynchronous `warpgroup_mma`. Each column of `sums` gains the constant times the row's sum."""
    return gl.inline_asm(
        _code(rhs.shape[0], rhs.shape[1], rhs.dtype),
        wgmma.constraints(rhs.shape[0], rhs.shape[1] + COLUMNS, 2),
        [product, sums, fragments.in_operand_order(words), rhs, constants, has_begun],
        (product.type, sums.type),
    )


@gluon.constexpr_function
def _code(k: int, width: int, dtype: gl.dtype) -> str:
    box, results = min(width, _WIDEST_BOX.value), (width + COLUMNS.value) // 2
    operands = [f"${index}" for index in range(2 * results + k // 4 + 3)]
    *words, rhs, constants, has_begun = operands[2 * results :]
    before = width - box

    def parts(offset: int) -> list[tuple[str, list[str]]]:
        first = f"first, {offset + (k * box // 8 << 16)}", operands[: before // 2]
        last = f"last, {offset - (offset << 16)}", operands[before // 2 : results]
        return [first, last] if before else [last]

    return (
        "{ .reg .b32 first, last, stride, low; .reg .b64 descriptor; .reg .pred always; setp.eq.u32 always, 0, 0;"
        f" bfe.u32 first, {rhs}, 4, 14; add.u32 last, first, {k * before // 8};"
        f" bfe.u32 stride, {constants}, 4, 14; sub.u32 stride, stride, last; mad.lo.u32 last, stride, 65536, last;"
        f"{wgmma.instructions(dtype, box, words, has_begun, parts)} }}"
    )
