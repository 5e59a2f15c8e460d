"""A warpgroup's block of scores: the product that gives it, a scale that is deferred, the mask and dropout."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from jax_hopper.kernels.attention import block_mask, dense_mask, mods
from jax_hopper.kernels.attention.block_mask import BlockMask
from jax_hopper.kernels.attention.score import Dropout, ScoreFunction
from jax_hopper.kernels.attention.sm90.vectors import Staged, is_by_distance
from jax_hopper.kernels.common import scalar
from jax_hopper.kernels.common.strided import address
from jax_hopper.kernels.sm90 import fragments, ptx
from jax_hopper.kernels.sm90.tiles import Tile
from jax_hopper.spec.attention.params import LEAST_UNIT, MOST_UNIT

_LEAST_UNIT, _MOST_UNIT = map(gl.constexpr, (LEAST_UNIT, MOST_UNIT))


@gluon.constexpr_function
def _pieces(size: int) -> tuple[tuple[int, int], ...]:
    """The start and width of each power of two in a size that is rounded up to 16."""
    size += -size % 16
    return tuple((size & -2 * width, width) for width in (256, 128, 64, 32, 16) if size & width)


@gluon.jit
def in_pieces(tile: "Tile", SIZE: gl.constexpr) -> gl.tuple:
    """The columns that hold data, as slices that `wgmma` takes."""
    PIECES: gl.constexpr = _pieces(SIZE)
    slices: gl.tuple = ()
    for piece in gl.static_range(len(PIECES)):
        slices += (tile.slice(*PIECES[piece], 1),)
    return slices


@gluon.jit
def start_product(lhs: gl.tuple, rhs: "Tile", SIZE: gl.constexpr, term: gl.tensor = None) -> gl.tensor:
    """Starts `lhs @ rhs.T + term`. `lhs` is `in_pieces`, which may have been loaded into registers."""
    product, pieces = fragments.zeros(rhs.shape[0]) if term is None else term, in_pieces(rhs, SIZE)
    for piece in gl.static_range(len(pieces)):
        adds = piece > 0 or term is not None
        product = warpgroup_mma(lhs[piece], pieces[piece].permute((1, 0)), product, use_acc=adds, is_async=True)
    return product


@gluon.constexpr_function
def product_count(size: int) -> int:
    """How many asynchronous products `start_product` issues."""
    return len(_pieces(size))


@gluon.jit
def defers_scale(fn: ScoreFunction) -> gl.constexpr:
    """A scale outside the unit that nothing follows joins the exponent's factor too, except on slow paths."""
    if fn.is_batch_invariant:
        # A whole warp takes a slow path, which rounds otherwise.
        return False
    else:
        return not fn.is_product and fn.softcap is None and fn.bias is None and fn.mod is None


@gluon.jit
def cannot_defer(fn: ScoreFunction, scale: gl.tensor) -> gl.tensor:
    """Then every step must take the slow path. With a scale for each row, each warp has its own answer."""
    if not defers_scale(fn):
        return gl.to_tensor(False)
    elif len(scale.shape) == 0:
        return not ((scale > _LEAST_UNIT) & (scale < _MOST_UNIT))
    else:
        return ptx.any_in_warp(~((scale > _LEAST_UNIT) & (scale < _MOST_UNIT)))


@gluon.jit
def apply_mask(mask: BlockMask, corner: gl.tuple, by_row: Staged, by_column: Staged, scores: gl.tensor) -> gl.tensor:
    """As `block_mask.apply`, but the window and the dense mask become one word for each row of a thread."""
    COLUMNS: gl.constexpr = scores.shape[1]
    batch, head, row, column = corner
    rows = row + fragments.rows()
    start, stop = block_mask.span(mask, rows)
    stop = gl.where(rows < mask.rows, stop, 0)
    if by_row.has("key_start"):
        start = gl.maximum(start, by_row.per_row("key_start"))
    if by_row.has("key_stop"):
        stop = gl.minimum(stop, by_row.per_row("key_stop"))
    ROW_IDS: gl.constexpr = "key_segments" if mask.transposed else "query_segments"
    if by_row.has(ROW_IDS):
        stop = gl.where(by_row.per_row(ROW_IDS) >= 0, stop, 0)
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
    kept = scores
    # A function is often all that cuts a block.
    if True if mask.mod is None else ptx.any_in_warp(~bits << (32 - COLUMNS // 4) != 0):
        kept = fragments.keep(scores, bits)
    scores, keys = kept, fragments.along_rows(rows, scores)
    if by_column.has("key_start"):
        scores = gl.where(keys >= by_column.along_columns("key_start"), scores, float("-inf"))
    if by_column.has("key_stop"):
        scores = gl.where(keys < by_column.along_columns("key_stop"), scores, float("-inf"))
    if by_row.has(ROW_IDS):
        column_ids = by_column.along_columns("query_segments" if mask.transposed else "key_segments")
        scores = gl.where(by_row.along_rows(ROW_IDS, scores) == column_ids, scores, float("-inf"))
    if mask.mod is not None:
        operands = mod_operands(mask.mod, mask, corner, (by_row, by_column), None, scores)
        scores = gl.where(scalar.evaluate(mask.mod.value, operands), scores, float("-inf"))
    return scores


@gluon.jit
def mod_operands(
    function: mods.Function, mask: BlockMask, corner: gl.tuple, staged: gl.tuple, WINDOW: gl.constexpr, like: gl.tensor
) -> gl.tuple:
    """For a block. `staged` are the vectors by row and by column, and `WINDOW` is as in `Staged.along_diagonals`."""
    by_row, by_column = staged
    by_key = staged[0 if mask.transposed else 1]
    values: gl.tuple = ()
    for index in gl.static_range(len(function.operands)):
        if function.operands[index].array is not None:
            rows, columns = fragments.coordinates(corner[2], corner[3], like.shape[1])
            pairs = (columns, rows) if mask.transposed else (rows, columns)
            values += (mods.read(function.operands[index], corner[:2] + pairs),)
        elif is_by_distance(function.operands[index].axis):
            values += (by_key.along_diagonals(function.operands[index].axis, WINDOW, like),)
        elif by_row.has(function.operands[index].axis):
            values += (by_row.along_rows(function.operands[index].axis, like),)
        else:
            values += (by_column.along_columns(function.operands[index].axis),)
    return values


@gluon.jit
def drop(dropout: Dropout, noise: gl.tuple, kept: gl.tensor, dropped: gl.tensor) -> gl.tensor:
    """Chooses by `score.is_kept`. Left to itself, the assembler tests every pair first, and packs the predicates."""
    return gl.inline_asm_elementwise(
        "{ .reg .b32 word; .reg .pred kept; mul.lo.u32 word, $1, $2; setp.ge.u32 kept, word, $3;"
        " selp.f32 $0, $4, $5, kept; }",
        "=f,r,r,r,f,f",
        [noise[0], noise[1], dropout.threshold ^ -(2**31), kept, dropped],
        gl.float32,
        is_pure=True,
        pack=1,
    )
