"""Widens tiles of 8-bit pages to float16, from the stages that TMA fills to those that `wgmma` reads.

Both tiles are boxes of up to 64 columns, in the same order. A warp takes every fourth run of 512 numbers. A run is
whole rows of a box, and after it both swizzles repeat. Widening to bfloat16 would take four times the instructions,
which overflow their cache, so bfloat16 queries are converted instead.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from jax_hopper.kernels.attention import score
from jax_hopper.kernels.common import intrinsics
from jax_hopper.kernels.sm90 import fragments, ptx, tiles
from jax_hopper.kernels.sm90.pipeline import Pipeline

WARPS = gl.constexpr(4)
_RUN = gl.constexpr(512)
_STRIDE = gl.constexpr(_RUN.value * WARPS.value)


@gluon.jit
def pass_on(narrow: Pipeline, wide: Pipeline, index: gl.tensor, metadata: gl.tuple) -> None:
    """A stage that has been waited for. It waits in registers, so that TMA can refill the narrow one meanwhile."""
    sources, targets = tiles.parts(narrow.tile(index)), tiles.parts(wide.tile(index))
    runs: gl.tuple = ()
    for part in gl.static_range(len(sources)):
        gl.static_assert(sources[part].numel % _STRIDE == 0)
        for start in gl.static_range(0, gl.constexpr(sources[part].numel), _STRIDE):
            runs += (_load(sources[part], start),)
    bits = 0
    for run in gl.static_range(len(runs)):
        bits |= runs[run][0]
    # Always true, but the release then waits for the loads.
    narrow.consumer_release(index, not ptx.any_in_warp(bits & ptx.opaque_zero(index) != 0))
    wide.producers_acquire(index, metadata)
    for part in gl.static_range(len(sources)):
        for start in gl.static_range(0, gl.constexpr(sources[part].numel), _STRIDE):
            _store(sources[part], targets[part], start, runs[(part * sources[0].numel + start) // _STRIDE])
    fence_async_shared()
    wide.producer_commit(index)


@gluon.jit
def _offsets(narrow: gl.shared_memory_descriptor, BYTES: gl.constexpr) -> gl.tensor:
    """Of each thread's first 16 numbers, where a number takes so many bytes."""
    WIDTH: gl.constexpr = narrow.layout.swizzle_byte_width
    thread = gl.arange(0, 32 * WARPS, gl.BlockedLayout([1], [32], [WARPS], [0]))
    # Adjacent lanes take adjacent rows, which the swizzle puts in different banks.
    ROWS: gl.constexpr = _RUN // WIDTH
    offset = BYTES * (_RUN * (thread // 32) + thread % ROWS * WIDTH + thread % 32 // ROWS * 16)
    return offset ^ (offset >> 3 & BYTES * WIDTH - 16)


@gluon.jit
def _load(narrow: gl.shared_memory_descriptor, START: gl.constexpr) -> gl.tuple:
    offsets = _offsets(narrow, 1)
    CODE: gl.constexpr = "{ .reg .b32 place; add.u32 place, $4, $5; ld.shared.v4.b32 {$0, $1, $2, $3}, [place+$6]; }"
    return gl.inline_asm(CODE, "=r,=r,=r,=r,r,r,n", [narrow, offsets, START], (offsets.type,) * 4)


@gluon.jit
def _store(
    narrow: gl.shared_memory_descriptor, wide: gl.shared_memory_descriptor, START: gl.constexpr, words: gl.tuple
) -> None:
    offsets = _offsets(narrow, 2)
    for half in gl.static_range(2):
        pair = words[2 * half : 2 * half + 2]
        gl.inline_asm(_store_code(narrow.dtype), "r,r,r,r,n", pair + (wide, offsets ^ 16 * half, 2 * START))


@gluon.constexpr_function
def _store_code(narrow: gl.dtype) -> str:
    store = " add.u32 place, $2, $3; st.shared.v4.b32 [place+$4], {pair0, pair1, pair2, pair3}; }"
    if narrow == gl.int8:
        pairs = intrinsics.int8_code("$0", "pair0", "pair1") + intrinsics.int8_code("$1", "pair2", "pair3")
        return f"{{ .reg .b32 place, pair<4>; {pairs}{store}"
    convert = f"cvt.rn.f16x2.{'e4m3' if narrow == gl.float8e4nv else 'e5m2'}x2"
    return (
        "{ .reg .b16 half<4>; .reg .b32 place, pair<4>; mov.b32 {half0, half1}, $0; mov.b32 {half2, half3}, $1;"
        f"{''.join(f' {convert} pair{at}, half{at};' for at in range(4))}{store}"
    )


@gluon.jit
def queries_to_float16(pieces: gl.tuple) -> gl.tensor:
    """Converts a consumer's bfloat16 queries where they lie. Returns the power of two that each row lost."""
    largest = gl.zeros([fragments.ROWS, 4], gl.float32, fragments.QUADS)
    loaded = [piece.load(fragments.layout(piece.shape[1])) for piece in pieces]
    for at in gl.static_range(len(pieces)):
        largest = gl.maximum(largest, fragments.thread_max(gl.abs(loaded[at])).to(gl.float32))
    powers, inverses = score.float16_powers(gl.max(largest, 1))
    for at in gl.static_range(len(pieces)):
        scaled = loaded[at].to(gl.float32) * fragments.along_rows(inverses, loaded[at])
        pieces[at].store(scaled.to(gl.float16).to(gl.bfloat16, bitcast=True))
    fence_async_shared()
    return powers
