"""A block's weights in float8, four to a word. Each row's largest becomes `TOP`, so no block is lost beside another."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jax_hopper.kernels.attention.sm90.float8.values import KEYS
from jax_hopper.kernels.sm90 import fragments

TOP = gl.constexpr(448.0)
_TOP_BITS = gl.constexpr(126)
_LEAST = gl.constexpr(1e-35)
# In powers of two. The rounding of a far lower block's exponents could carry past `TOP`, into NaN.
_MOST_BELOW = gl.constexpr(100.0)

type Registers = tuple[tuple[str, ...], ...]


@gluon.jit
def from_scores(
    scores: gl.tensor, maxes: gl.tensor, factor: gl.tensor, offset: gl.tensor
) -> tuple[gl.tensor, gl.tensor]:
    """`exp2(scores * factor - offset)` with no exponential, and the weight that `TOP` stands for.

    A float's bits are nearly linear in its logarithm, with eight steps to each power of two in float8. So they come
    from one multiply-add, which a cast rounds to a byte and keeps from going negative. That cast turns a NaN into zero,
    so the second result alone carries it, from `maxes`.
    """
    factor = gl.maximum(factor, _LEAST)
    top = fragments.maximum_or_nan(maxes * factor, offset - _MOST_BELOW)
    bits = gl.fma(scores, fragments.along_rows(8 * factor, scores), fragments.along_rows(_TOP_BITS - 8 * top, scores))
    return gl.inline_asm(_integers_code, ("=&r", "f"), (bits,), _words_type(), is_pure=True), gl.exp2(top - offset)


@gluon.jit
def rounded(weights: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """From weights of any sign, with the same results as `from_scores`."""
    largest = gl.maximum(gl.max(fragments.thread_max(gl.abs(weights)), 1), _LEAST)
    raised = weights * fragments.along_rows(gl.fdiv(TOP, largest), weights)
    return gl.inline_asm(_rounding_code, ("=&r", "f"), (raised,), _words_type(), is_pure=True), largest


@gluon.constexpr_function
def _words_type() -> gl.distributed_type:
    words = KEYS.value // 4
    return gl.distributed_type(gl.int32, [fragments.ROWS.value, words], fragments.operand_order(words))


@gluon.constexpr_function
def _packing_code(outputs: Registers, inputs: Registers, declared: str, packing: str) -> str:
    """A word has a row's two numbers from each of two adjacent groups of eight columns."""
    (words,), (numbers,) = outputs, inputs
    code = f"{{ .reg {declared};"
    for at, word in enumerate(words):
        first = at // 2 * 8 + at % 2 * 2
        code += packing.format(*(numbers[first + place] for place in (0, 1, 4, 5)), word=word)
    return code + " }"


@gluon.constexpr_function
def _integers_code(outputs: Registers, inputs: Registers) -> str:
    """The assembler makes one instruction of each `cvt.pack` and its two casts."""
    packing = "".join(f" cvt.rni.s32.f32 whole{at}, {{{at}}};" for at in range(4))
    packing += " cvt.pack.sat.u8.s32.b32 high, whole3, whole2, 0; cvt.pack.sat.u8.s32.b32 {word}, whole1, whole0, high;"
    return str(_packing_code(outputs, inputs, ".b32 whole<4>, high", packing))


@gluon.constexpr_function
def _rounding_code(outputs: Registers, inputs: Registers) -> str:
    cast = "cvt.rn.satfinite.e4m3x2.f32"
    packing = f" {cast} low, {{1}}, {{0}}; {cast} high, {{3}}, {{2}};" + " mov.b32 {word}, {{low, high}};"
    return str(_packing_code(outputs, inputs, ".b16 low, high", packing))
