"""Widens tiles of float8 pages to the queries' dtype, from the stages that TMA fills to those that `wgmma` reads.

Both tiles are boxes of up to 64 columns, in the same order. A warp takes a run of 512 numbers at a time, which is whole
rows of a box, and after which both swizzles repeat.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from jax_hopper.kernels.sm90 import tiles
from jax_hopper.kernels.sm90.pipeline import Pipeline

WARPS = gl.constexpr(3)  # Those that are left in the producer's warpgroup.
_RUN = gl.constexpr(512)


@gluon.jit
def pass_on(narrow: Pipeline, wide: Pipeline, index: gl.tensor, metadata: gl.tuple, FIRST: gl.constexpr) -> None:
    """A partition's share of a stage that it has waited for. `FIRST` is the rank of its first warp."""
    wide.producer_acquire(index, metadata)
    sources, targets = tiles.parts(narrow.tile(index)), tiles.parts(wide.tile(index))
    for part in gl.static_range(len(sources)):
        _widen(sources[part], targets[part], FIRST)
    fence_async_shared()
    narrow.consumer_release(index)
    wide.producer_commit(index)


@gluon.jit
def _widen(narrow: gl.shared_memory_descriptor, wide: gl.shared_memory_descriptor, FIRST: gl.constexpr) -> None:
    WIDTH: gl.constexpr = narrow.layout.swizzle_byte_width
    thread = gl.arange(0, 32 * gl.num_warps(), gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    # Adjacent lanes take adjacent rows, which the swizzle puts in different banks.
    ROWS: gl.constexpr = _RUN // WIDTH
    first = _RUN * (FIRST + thread // 32) + thread % ROWS * WIDTH + thread % 32 // ROWS * 16
    CODE: gl.constexpr = _loop(narrow.shape, narrow.dtype, wide.dtype)
    gl.inline_asm(CODE, "r,r,r,r", [narrow, wide, _swizzled(first, WIDTH), _swizzled(2 * first, 2 * WIDTH)])


@gluon.jit
def _swizzled(offset: gl.tensor, ROW_BYTES: gl.constexpr) -> gl.tensor:
    return offset ^ (offset >> 3 & ROW_BYTES - 16)


@gluon.constexpr_function
def _conversion(pair: int, narrow: gl.dtype, wide: gl.dtype) -> str:
    kind = "e4m3" if narrow == gl.float8e4nv else "e5m2"
    code = f"mov.b32 {{half0, half1}}, word{pair // 2}; cvt.rn.f16x2.{kind}x2 pair{pair}, half{pair % 2};"
    if wide == gl.bfloat16:
        # Moving the bits and rescaling is no quicker, and loses NaN.
        code += f" mov.b32 {{half2, half3}}, pair{pair}; cvt.f32.f16 whole0, half2; cvt.f32.f16 whole1, half3;"
        code += f" prmt.b32 pair{pair}, whole0, whole1, 0x7632;"
    return f"{{ .reg .b16 half<4>; .reg .b32 whole<2>; {code} }}"


@gluon.constexpr_function
def _loop(shape: list[int], narrow: gl.dtype, wide: gl.dtype) -> str:
    """Any unrolling was timed slower. Unless the words are set first, the assembler keeps them live for good."""
    stride, words = _RUN.value * WARPS.value, "{word0, word1, word2, word3}"
    return (
        "{ .reg .b32 source, left, place<2>, word<4>, pair<8>; .reg .pred more;"
        f"{''.join(f' mov.b32 word{word}, 0;' for word in range(4))}"
        " add.u32 source, $0, $2; add.u32 place0, $1, $3; xor.b32 place1, place0, 16;"
        f" sub.s32 left, $2, {shape[0] * shape[1]}; setp.lt.s32 more, left, 0;"
        f' @more ld.shared.v4.b32 {words}, [source]; @!more bra.uni done; again: .pragma "nounroll";'
        f" {' '.join(_conversion(pair, narrow, wide) for pair in range(8))}"
        f" setp.lt.s32 more, left, {-stride}; @more ld.shared.v4.b32 {words}, [source+{stride}];"
        " st.shared.v4.b32 [place0], {pair0, pair1, pair2, pair3};"
        " st.shared.v4.b32 [place1], {pair4, pair5, pair6, pair7};"
        f" add.u32 source, source, {stride}; add.u32 left, left, {stride};"
        f" add.u32 place0, place0, {2 * stride}; add.u32 place1, place1, {2 * stride};"
        " @more bra.uni again; done: }"
    )
