"""Loads a piece of the weights from a stage into the registers of `wgmma`'s left operand.

A piece is a consumer's 64 columns, for some terms of K. Each word gets two terms, one in the low bits of either half.
Whatever lies above them is left for `widening.py` to clear. If that can take high nibbles, a thread's second column
stays four bits up.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jax_hopper.kernels.sm90 import fragments

# Terms of K that one load gives.
SHORTEST_PIECE = 32

type _Operands = tuple[tuple[str, ...], ...]


@gluon.jit
def columns(BITS: gl.constexpr, TRANSPOSED: gl.constexpr) -> gl.tensor:
    """Which of a consumer's columns each row of its sums stands for. A thread takes those that share a byte or two."""
    row = fragments.rows()
    if TRANSPOSED:
        return row
    elif BITS == 8:
        return row & 48 | (row & 7) << 1 | row >> 3 & 1
    else:
        return row & 32 | (row & 7) << 2 | row >> 3 & 3


@gluon.jit
def in_order(sums: gl.tensor, BITS: gl.constexpr, TRANSPOSED: gl.constexpr) -> gl.tensor:
    """Undoes both that order and the transposition, with no data moved."""
    ROWS: gl.constexpr = sums.shape[1]
    RUN: gl.constexpr = 1 if TRANSPOSED else 16 // BITS
    return sums.reshape([8 // RUN, RUN, 8, ROWS]).permute((3, 0, 2, 1)).reshape([ROWS, fragments.ROWS])


@gluon.jit
def offset(
    tile: gl.shared_memory_descriptor, CONSUMER: gl.constexpr, BITS: gl.constexpr, TRANSPOSED: gl.constexpr
) -> gl.tensor:
    """Of the first bytes that each thread addresses in a tile."""
    WIDTH: gl.constexpr = tile.layout.swizzle_byte_width
    thread = _threads()
    warp, lane = thread // 32, thread % 32
    if TRANSPOSED:
        box, place = 0, (CONSUMER * fragments.ROWS + warp * 16 + lane // 4) * WIDTH + lane % 4 * (BITS // 4)
    else:
        first = (CONSUMER * 4 + warp) * BITS // 8 * 16
        box, place = first // WIDTH, lane * WIDTH + first % WIDTH
    return box * (tile.shape[0] * WIDTH) + (place ^ place >> 3 & WIDTH - 16)


@gluon.jit
def _threads() -> gl.tensor:
    return gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))


@gluon.constexpr_function
def _across(outputs: _Operands, inputs: _Operands) -> str:
    """A transposing load gives a thread two terms of some adjacent columns."""
    (words,), ((tile,), (offset,), (shift,), (width,), (start,), (between,)) = outputs, inputs
    code = f"{{ .reg .b32 place, next, loaded<4>; add.u32 place, {tile}, {offset}; add.u32 next, {shift}, {between};"
    for at, word in enumerate(words):
        if at % 8 == 0:
            code += " ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {loaded0, loaded1, loaded2, loaded3},"
            code += f" [place+({start}+{4 * at})*{width}];"
        code += f" shr.b32 {word}, loaded{at // 2 % 4}, {'next' if at % 2 else shift};"
    return code + " }"


@gluon.constexpr_function
def _along(bits: int, width: int, start: int, count: int) -> str:
    """The two terms are adjacent, and are moved apart."""
    code = "{ .reg .b32 place;"
    for word in range(count):
        byte = (start + word // 2 * 8) * bits // 8
        code += f" xor.b32 place, ${count + 1}, {byte // 16 * 16}; add.u32 place, place, ${count};"
        code += f" ld.shared.u{2 * bits} ${word}, [place+{word % 2 * 8 * width + byte % 16}];"
        code += f" prmt.b32 ${word}, ${word}, 0, 0x4140;" if bits == 8 else f" mul.lo.u32 ${word}, ${word}, 0x1001;"
    return code + " }"


@gluon.jit
def load(
    tile: gl.shared_memory_descriptor,
    offset: gl.tensor,
    START: gl.constexpr,
    TERMS: gl.constexpr,
    format: gl.tuple,
    TRANSPOSED: gl.constexpr,
) -> gl.tensor:
    BITS: gl.constexpr = format.bits
    WIDTH: gl.constexpr = tile.layout.swizzle_byte_width
    TYPE: gl.constexpr = gl.distributed_type(
        gl.int32, [fragments.ROWS, TERMS // 2], fragments.operand_order(TERMS // 2)
    )
    if TRANSPOSED:
        return gl.inline_asm(
            _along(BITS, WIDTH, START, TERMS // 4), "=&r," * (TERMS // 4) + "r,r", (tile, offset), TYPE
        )
    else:
        # Two warps share the four columns of 4 bits that each half of a word holds.
        shift = _threads() // 32 % (8 // BITS) * 8
        arguments = tile, offset, shift, WIDTH, START, 0 if format.takes_high_nibbles else BITS
        return gl.inline_asm(_across, ("=&r", "r", "r", "r", "n", "n", "n"), arguments, TYPE)
