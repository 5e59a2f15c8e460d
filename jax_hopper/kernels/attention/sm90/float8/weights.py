"""A block's weights in float8, four to a word. Each row's largest becomes `TOP`, so no block is lost beside another."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jax_hopper.kernels.attention.sm90.float8.values import KEYS
from jax_hopper.kernels.sm90 import fragments

TOP = gl.constexpr(448.0)
_TOP_BITS = gl.constexpr(126)
_LEAST_FLOAT16 = gl.constexpr(2.0**-24)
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
    from one multiply-add, which a cast to a subnormal float16 rounds to an integer and keeps from going negative.
    """
    top = gl.maximum(maxes * factor, offset - _MOST_BELOW)
    slope = gl.maximum(8 * _LEAST_FLOAT16 * factor, _LEAST)
    offsets = fragments.along_rows(_TOP_BITS * _LEAST_FLOAT16 - 8 * _LEAST_FLOAT16 * top, scores)
    bits = gl.fma(scores, fragments.along_rows(slope, scores), offsets)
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
def _packing_code(outputs: Registers, inputs: Registers, pair: str, cast: str, join: str) -> str:
    """A word has a row's two numbers from each of two adjacent groups of eight columns."""
    (words,), (numbers,) = outputs, inputs
    code = f"{{ .reg .{pair} low, high;"
    for at, word in enumerate(words):
        first = at // 2 * 8 + at % 2 * 2
        for half, place in (("low", first), ("high", first + 4)):
            code += f" {cast} {half}, {numbers[place + 1]}, {numbers[place]};"
        code += join.format(word)
    return code + " }"


@gluon.constexpr_function
def _integers_code(outputs: Registers, inputs: Registers) -> str:
    return str(_packing_code(outputs, inputs, "b32", "cvt.rn.relu.f16x2.f32", " prmt.b32 {}, low, high, 0x6420;"))


@gluon.constexpr_function
def _rounding_code(outputs: Registers, inputs: Registers) -> str:
    return str(_packing_code(outputs, inputs, "b16", "cvt.rn.satfinite.e4m3x2.f32", " mov.b32 {}, {{low, high}};"))
