"""`wgmma` in assembly, whose left operand is words from `fragments.pack`."""

from collections.abc import Callable, Sequence

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jax_hopper.kernels.sm90 import fragments

K = gl.constexpr(16)  # Of one instruction.
_WIDEST = gl.constexpr(128)  # Columns of one instruction, where the assembler allots 128 registers.


@gluon.jit
def start_product(
    words: gl.tensor, rhs: gl.shared_memory_descriptor, product: gl.tensor, has_begun: gl.tensor
) -> gl.tensor:
    """An asynchronous `warpgroup_mma` for a CTA of 16 warps. Gluon's would take registers for a copy of the words."""
    CODE: gl.constexpr = _code(rhs.shape[0], rhs.shape[1], rhs.dtype, rhs.layout.swizzle_byte_width // 2)
    arguments = [product, fragments.in_operand_order(words), rhs, has_begun]
    return gl.inline_asm(CODE, constraints(rhs.shape[0], rhs.shape[1], 1), arguments, product.type)


@gluon.constexpr_function
def constraints(k: int, columns: int, tiles: int) -> str:
    """For the accumulators, the words, so many tiles, and whether to add."""
    results = columns // 2
    return ",".join(["=f"] * results + [*map(str, range(results))] + ["r"] * (k // 4 + tiles) + ["b"])


@gluon.constexpr_function
def instructions(
    dtype: gl.dtype, box: int, words: Sequence[str], has_begun: str, parts: Callable[[int], list[tuple[str, list[str]]]]
) -> str:
    """For the offset of each step's rows, `parts` gives each instruction's descriptor, as two terms, and accumulators.

    A descriptor counts in 16 bytes. Its low word is the address and the stride between boxes, and its high word the
    stride between groups of eight rows and the swizzle.
    """
    high, kind = box | {64: 1, 32: 2}[box] << 30, "bf16" if dtype == gl.bfloat16 else "f16"
    code = " wgmma.fence.sync.aligned;"
    for step in range(len(words) // 4):
        lhs, adds = ", ".join(words[4 * step : 4 * step + 4]), "always" if step else has_begun
        for low, accumulators in parts(step * K.value * box // 8):
            code += (
                f" add.s32 low, {low}; mov.b64 descriptor, {{low, {high}}};"
                f" wgmma.mma_async.sync.aligned.m64n{2 * len(accumulators)}k16.f32.{kind}.{kind}"
                f" {{{', '.join(accumulators)}}}, {{{lhs}}}, descriptor, {adds}, 1, 1, 1;"
            )
    return code + " wgmma.commit_group.sync.aligned;"


@gluon.constexpr_function
def _code(k: int, width: int, dtype: gl.dtype, box: int) -> str:
    operands = [f"${index}" for index in range(width + k // 4 + 2)]
    *words, rhs, has_begun = operands[width:]

    def parts(offset: int) -> list[tuple[str, list[str]]]:
        low, results, most = offset + (k * box // 8 << 16), operands[: width // 2], _WIDEST.value
        return [(f"first, {low + k * at // 8}", results[at // 2 :][: most // 2]) for at in range(0, width, most)]

    return (
        "{ .reg .b32 first, low; .reg .b64 descriptor; .reg .pred always; setp.eq.u32 always, 0, 0;"
        f" bfe.u32 first, {rhs}, 4, 14;{instructions(dtype, box, words, has_begun, parts)} }}"
    )
