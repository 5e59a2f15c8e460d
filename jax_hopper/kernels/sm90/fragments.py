"""How a warpgroup holds a 64-row accumulator, and operations that exploit it.

Each thread holds two rows and, of every eight columns, two adjacent ones. Four threads, a quad, share a row.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jax_hopper.kernels.sm90 import ptx

ROWS = gl.constexpr(64)

# Shape [64, 4]: one number for each thread of a row's quad.
QUADS = gl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[8, 0]],
        lane_bases=[[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[64, 4],
    )
)
PER_ROW = gl.constexpr(gl.SliceLayout(1, QUADS.value))


@gluon.constexpr_function
def layout(columns: int, k: int = 16) -> gl.NVMMADistributedLayout:
    """`k` is that of one instruction: 32 for float8."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, k])


@gluon.constexpr_function
def lhs_layout(columns: int) -> gl.DotOperandLayout:
    """Of a 16-bit left operand, in a product that has so many columns."""
    return gl.DotOperandLayout(0, layout(columns), 2)


@gluon.jit
def rows() -> gl.tensor:
    """As `arange`, but made afresh. What follows from an `arange` is hoisted, and holds registers for good."""
    return gl.inline_asm(
        "{ .reg .b32 thread, warp; mov.b32 thread, %tid.x; bfe.u32 warp, thread, 5, 2; bfe.u32 $0, thread, 2, 3;"
        " mad.lo.u32 $0, warp, 16, $0; add.u32 $1, $0, 8; }",
        "=r,=r",
        result_types=gl.distributed_type(gl.int32, [ROWS], PER_ROW),
    )


@gluon.jit
def quad_members() -> gl.tensor:
    return gl.arange(0, 4, gl.SliceLayout(0, QUADS))[None, :]


@gluon.jit
def coordinates(row: gl.tensor, column: gl.tensor, COLUMNS: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The rows and the columns of a tile whose corner is given, shaped to broadcast against it.

    `column` is a multiple of `COLUMNS`. Rounding it shows that to the compiler, which then widens loads.
    """
    LAYOUT: gl.constexpr = layout(COLUMNS)
    down = gl.convert_layout(row + rows(), gl.SliceLayout(1, LAYOUT), assert_trivial=True)
    return down[:, None], (column // COLUMNS * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT)))[None, :]


@gluon.jit
def zeros(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.zeros([ROWS, COLUMNS], gl.float32, layout(COLUMNS))


@gluon.jit
def pack(x: gl.tensor, DTYPE: gl.constexpr, RELU: gl.constexpr = False) -> gl.tensor:
    """Rounds to 16 bits, two to a word. Unlike a cast, it stays where it is written and survives a loop intact."""
    even, odd = x.reshape([ROWS, x.shape[1] // 2, 2]).split()
    return ptx.round_pair(even, odd, DTYPE, RELU)


@gluon.jit
def _interleave(even: gl.tensor, odd: gl.tensor) -> gl.tensor:
    COLUMNS: gl.constexpr = 2 * even.shape[1]
    return gl.convert_layout(gl.join(even, odd).reshape([ROWS, COLUMNS]), layout(COLUMNS), assert_trivial=True)


@gluon.jit
def unpack(words: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    return _interleave(words.to(gl.int16), (words >> 16).to(gl.int16)).to(DTYPE, bitcast=True)


@gluon.jit
def widen(words: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """As `unpack`, but to float32."""
    return _interleave(*ptx.widen_pair(words, DTYPE))


@gluon.jit
def as_lhs(words: gl.tensor, rhs: gl.shared_memory_descriptor) -> gl.tensor:
    return gl.convert_layout(unpack(words, rhs.dtype), lhs_layout(rhs.shape[1]), assert_trivial=True)


@gluon.constexpr_function
def operand_order(words: int) -> gl.DistributedLinearLayout:
    quads = QUADS.value
    in_registers = quads.reg_bases + [[0, 1 << bit] for bit in range(2, words.bit_length() - 1)]
    return gl.DistributedLinearLayout(in_registers, quads.lane_bases, quads.warp_bases, [], [64, words])


@gluon.jit
def in_operand_order(words: gl.tensor) -> gl.tensor:
    """For assembly: the order of the registers of `wgmma` and of `stmatrix`."""
    return gl.convert_layout(words, operand_order(words.shape[1]), assert_trivial=True)


@gluon.constexpr_function
def _matrix_code(outputs: tuple[tuple[str, ...], ...], inputs: tuple[tuple[str, ...], ...]) -> str:
    (tile,), (offset,), (zero,), words = inputs + outputs
    code = f"{{ .reg .b32 first, place; add.u32 first, {tile}, {zero}; add.u32 first, first, {offset};"
    for word in range(0, len(words), 4):
        registers, kind = f"{{{', '.join(words[word : word + 4])}}}", "matrix.sync.aligned.m8n8.x4.shared.b16"
        code += f" xor.b32 place, first, {8 * word};"
        code += f" ld{kind} {registers}, [place];" if outputs else f" st{kind} [place], {registers};"
    return code + " }"


@gluon.jit
def _matrix_places(tile: gl.tensor, ROW: gl.constexpr, step: gl.tensor) -> gl.tuple:
    thread = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    row = ROW + thread // 32 * 16 + thread % 16
    return tile, 128 * row + 16 * (thread // 16 % 2 ^ row % 8), ptx.opaque_zero(step)


@gluon.jit
def store_words(tile: gl.tensor, ROW: gl.constexpr, words: gl.tensor, step: gl.tensor) -> None:
    """Into a tile of 64 columns, from that row on. Gluon's store would wait for the whole warpgroup."""
    gl.inline_asm(_matrix_code, ("r", "r", "r", "r"), _matrix_places(tile, ROW, step) + (in_operand_order(words),))


@gluon.jit
def load_words(tile: gl.tensor, step: gl.tensor) -> gl.tensor:
    """The reverse of `store_words`. Each warp reads only its own rows."""
    TYPE: gl.constexpr = gl.distributed_type(gl.int32, [ROWS, 32], operand_order(32))
    return gl.inline_asm(_matrix_code, ("=&r", "r", "r", "r"), _matrix_places(tile, 0, step), TYPE)


@gluon.constexpr_function
def _diagonals_code(outputs: tuple[tuple[str, ...], ...], inputs: tuple[tuple[str, ...], ...]) -> str:
    (results,), ((vector,), (offset,), (stride,)) = outputs, inputs
    distances = [at // 4 * 8 + at % 2 - at // 2 % 2 * 8 for at in range(len(results))]
    code = f"{{ .reg .b32 first; add.u32 first, {vector}, {offset};"
    for result, distance in zip(results, distances, strict=True):
        loaded = results[distances.index(distance)]
        is_new = loaded == result
        code += f" ld.shared.f32 {result}, [first+{distance}*{stride}];" if is_new else f" mov.f32 {result}, {loaded};"
    return code + " }"


@gluon.jit
def load_diagonals(vector: gl.tensor, CORNER: gl.constexpr, STEP: gl.constexpr, like: gl.tensor) -> gl.tensor:
    """A tile of entry `CORNER + STEP * (column - row)`. A thread's two rows share all but two of their entries."""
    thread = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    entry = CORNER + STEP * (thread % 4 * 2 - thread // 32 * 16 - thread % 32 // 4)
    return gl.inline_asm(_diagonals_code, ("=&f", "r", "r", "n"), (vector, 4 * entry, 4 * STEP), like.type)


@gluon.jit
def along_rows(per_row: gl.tensor, like: gl.tensor) -> gl.tensor:
    """A scalar stays as it is."""
    if len(per_row.shape) == 0:
        return per_row
    else:
        return gl.convert_layout(per_row, gl.SliceLayout(1, like.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def store_per_row(vector: gl.shared_memory_descriptor, per_row: gl.tensor) -> None:
    """Of float32. Gluon's store would wait for the whole warpgroup."""
    gl.inline_asm(
        "{ .reg .b32 place; .reg .pred first; mov.b32 place, %laneid; and.b32 place, place, 3;"
        " setp.eq.u32 first, place, 0; mad.lo.u32 place, $1, 4, $0;"
        " @first st.shared.f32 [place], $3; @first st.shared.f32 [place+32], $4; }",
        "r,r,r,f,f",
        [vector, rows(), per_row],
    )


@gluon.jit
def _by_thread(x: gl.tensor) -> gl.tensor:
    return x.reshape([ROWS, x.shape[1] // 8, 4, 2]).permute((0, 2, 1, 3)).reshape([ROWS, 4, x.shape[1] // 4])


@gluon.jit
def thread_max(x: gl.tensor) -> gl.tensor:
    """Each thread's share of the row maximum, which needs no shuffle."""
    return gl.convert_layout(gl.max(_by_thread(x), 2), QUADS, assert_trivial=True)


@gluon.jit
def maximum_or_nan(x: gl.tensor, y: gl.tensor) -> gl.tensor:
    return gl.maximum(x, y, tl.PropagateNan.ALL)


@gluon.jit
def row_max_or_nan(x: gl.tensor) -> gl.tensor:
    by_thread = gl.convert_layout(gl.reduce(_by_thread(x), 2, maximum_or_nan), QUADS, assert_trivial=True)
    return gl.reduce(by_thread, 1, maximum_or_nan)


@gluon.jit
def thread_sum(x: gl.tensor) -> gl.tensor:
    return gl.convert_layout(gl.sum(_by_thread(x), 2), QUADS, assert_trivial=True)


@gluon.jit
def _bits_before(column: gl.tensor) -> gl.tensor:
    """One bit for each of the thread's own columns, set if it comes before `column`."""
    ahead = gl.maximum(column[:, None] - 2 * quad_members(), 0)
    return ptx.low_bits(2 * (ahead >> 3) + gl.minimum(ahead & 7, 2))


@gluon.constexpr_function
def _select_by_bit(outputs: tuple[tuple[str, ...], ...], inputs: tuple[tuple[str, ...], ...]) -> str:
    (results,), (elements, row_bits) = outputs, inputs
    code = "{ .reg .b32 bit; .reg .pred kept;"
    for row, bits in enumerate(row_bits):
        for column in range(len(elements) // 2):
            at = column // 2 * 4 + row * 2 + column % 2
            code += f" and.b32 bit, {bits}, {1 << column}; setp.ne.u32 kept, bit, 0;"
            code += f" selp.f32 {results[at]}, {elements[at]}, 0fFF800000, kept;"
    return code + " }"


@gluon.jit
def columns_between(start: gl.tensor, stop: gl.tensor) -> gl.tensor:
    """For each row, a bit for each of the thread's own columns, up to the 128th of the tile."""
    return _bits_before(stop) & ~_bits_before(start)


@gluon.jit
def keep(x: gl.tensor, bits: gl.tensor) -> gl.tensor:
    """Sets to -inf where the bit is clear. Tested in this order, bits become predicates seven at a time."""
    gl.static_assert(x.shape[1] <= 128)
    return gl.inline_asm(_select_by_bit, ("=&f", "f", "r"), [x, bits], x.type, is_pure=True)


@gluon.jit
def halves(x: gl.tensor) -> gl.tuple:
    """The left and the right half of the columns."""
    HALF: gl.constexpr = x.shape[1] // 2
    both = x.reshape([ROWS, 2, HALF]).permute((0, 2, 1)).split()
    return [gl.convert_layout(half, layout(HALF), assert_trivial=True) for half in both]


@gluon.jit
def joined(parts: gl.tuple) -> gl.tensor:
    """Side by side, with no data moved. Their number is a power of two."""
    if len(parts) == 1:
        return parts[0]
    else:
        COLUMNS: gl.constexpr = len(parts) * parts[0].shape[1]
        both = gl.join(joined(parts[: len(parts) // 2]), joined(parts[len(parts) // 2 :]))
        return gl.convert_layout(both.permute((0, 2, 1)).reshape([ROWS, COLUMNS]), layout(COLUMNS), assert_trivial=True)


@gluon.jit
def in_thread_order(x: gl.tensor) -> gl.tensor:
    """Flattens a tile so that each thread holds 16 adjacent bytes and each warp 512, with no data moved."""
    COLUMNS: gl.constexpr = x.shape[1]
    flat = x.reshape([4, 2, 8, COLUMNS // 8, 4, 2]).permute((3, 0, 2, 4, 1, 5)).reshape([ROWS * COLUMNS])
    return gl.convert_layout(flat, THREAD_ORDER, assert_trivial=True)


@gluon.jit
def from_thread_order(flat: gl.tensor) -> gl.tensor:
    COLUMNS: gl.constexpr = flat.shape[0] // ROWS
    x = flat.reshape([COLUMNS // 8, 4, 8, 4, 2, 2]).permute((1, 4, 2, 0, 3, 5)).reshape([ROWS, COLUMNS])
    return gl.convert_layout(x, layout(COLUMNS), assert_trivial=True)


THREAD_ORDER = gl.constexpr(gl.BlockedLayout([4], [32], [4], [0]))


@gluon.constexpr_function
def _runs_of(run: int, columns: int) -> gl.DistributedLinearLayout:
    """The accumulator's layout after threads of a quad have traded columns until each holds `run` adjacent ones."""
    in_lanes = {4: [8, 4], 8: [8, 16]}[run]
    in_registers = [1 << bit for bit in range(columns.bit_length() - 1) if 1 << bit not in in_lanes]
    return gl.DistributedLinearLayout(
        reg_bases=[[0, column] for column in in_registers] + [[8, 0]],
        lane_bases=[[0, column] for column in in_lanes] + [[1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[ROWS.value, columns],
    )


@gluon.jit
def for_wide_stores(x: gl.tensor) -> gl.tensor:
    """Gives each thread 16 adjacent bytes of a 16-bit tile, without going through shared memory."""
    if x.dtype.primitive_bitwidth == 16:
        # In two steps, since Triton uses shuffles only for a conversion that trades one bit.
        x = gl.convert_layout(gl.convert_layout(x, _runs_of(4, x.shape[1])), _runs_of(8, x.shape[1]))
    return x
