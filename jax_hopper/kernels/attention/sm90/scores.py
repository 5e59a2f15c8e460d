"""A warpgroup's block of scores: the product that gives it, and the mask of a partial block."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from jax_hopper.kernels.attention import block_mask, dense_mask
from jax_hopper.kernels.attention.block_mask import BlockMask
from jax_hopper.kernels.common.strided import address
from jax_hopper.kernels.sm90 import fragments


@gluon.constexpr_function
def _pieces(size: int) -> tuple[tuple[int, int], ...]:
    """The start and width of each power of two in a size that is rounded up to 16."""
    size += -size % 16
    return tuple((size & -2 * width, width) for width in (256, 128, 64, 32, 16) if size & width)


@gluon.jit
def start_product(lhs: gl.shared_memory_descriptor, rhs: gl.shared_memory_descriptor, SIZE: gl.constexpr) -> gl.tensor:
    """Starts `lhs @ rhs.T`, over only as many columns of the tiles as hold data."""
    PIECES: gl.constexpr = _pieces(SIZE)
    product = fragments.zeros(rhs.shape[0])
    if PIECES[0][1] == rhs.shape[1]:
        product = warpgroup_mma(lhs, rhs.permute((1, 0)), product, use_acc=False, is_async=True)
    else:
        for piece in gl.static_range(len(PIECES)):
            own_lhs, own_rhs = lhs.slice(*PIECES[piece], 1), rhs.slice(*PIECES[piece], 1)
            product = warpgroup_mma(own_lhs, own_rhs.permute((1, 0)), product, use_acc=piece > 0, is_async=True)
    return product


@gluon.constexpr_function
def product_count(size: int) -> int:
    """How many asynchronous products `start_product` issues."""
    return len(_pieces(size))


@gluon.jit
def apply_mask(
    mask: BlockMask, batch: gl.tensor, head: gl.tensor, row: gl.tensor, column: gl.tensor, scores: gl.tensor
) -> gl.tensor:
    """As `block_mask.apply`, but the window and the dense mask become one word for each row of a thread."""
    COLUMNS: gl.constexpr = scores.shape[1]
    rows = row + fragments.rows()
    start, stop = block_mask.row_span(mask, batch, rows)
    bits = fragments.columns_between(start - column, stop - column)
    if mask.dense is not None:
        member, existing = fragments.quad_members(), gl.minimum(rows, mask.rows - 1)[:, None]
        allowed = gl.zeros_like(bits)
        for block in gl.static_range((COLUMNS + dense_mask.BLOCK - 1) // dense_mask.BLOCK):
            word = (column // dense_mask.BLOCK + block) * 2 + member // 2
            words = gl.load(address(mask.dense, batch, head, word, existing))
            allowed |= (words >> member % 2 * 16 & 0xFFFF) << 16 * block
        # A tile narrower than a block may start in its middle.
        bits &= allowed >> column % dense_mask.BLOCK // 4
    rows, columns = fragments.coordinates(row, column, COLUMNS)
    return block_mask.apply_by_position(mask, batch, rows, columns, fragments.keep(scores, bits))
