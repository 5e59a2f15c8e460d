"""Counters in global memory, through which CTAs share out work and signal its end."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def fetch_add(counter: gl.tensor) -> gl.tensor:
    """Adds one, and gives the old count to the whole warp."""
    return gl.inline_asm(
        "{ .reg .pred leader; .reg .b32 old; mov.b32 old, %laneid; setp.eq.b32 leader, old, 0;"
        " @leader atom.relaxed.gpu.global.add.s32 old, [$1], 1; shfl.sync.idx.b32 $0, old, 0, 31, -1; }",
        "=r,l",
        [counter],
        gl.int32,
    )


@gluon.jit
def load(counter: gl.tensor) -> gl.tensor:
    """A recent count, the same for the whole warp."""
    return gl.inline_asm(
        "{ .reg .b32 own; ld.relaxed.gpu.global.s32 own, [$1]; shfl.sync.idx.b32 $0, own, 0, 31, -1; }",
        "=r,l",
        [counter],
        gl.int32,
    )


@gluon.jit
def signal(counter: gl.tensor) -> None:
    """Adds one for each warp, once all that the warp has written can be seen from every CTA."""
    gl.inline_asm(
        "{ .reg .pred leader; bar.warp.sync -1; elect.sync _|leader, -1;"
        " @leader red.release.gpu.global.add.s32 [$0], 1; }",
        "l",
        [counter],
    )


@gluon.jit
def wait(counter: gl.tensor, count: gl.tensor) -> None:
    """Until there are so many signals. Each acquiring load empties L1, so a long wait polls with relaxed ones."""
    gl.inline_asm(
        "{ .reg .pred short; .reg .b32 seen;"
        " acquire: ld.acquire.gpu.global.s32 seen, [$0]; setp.lt.s32 short, seen, $1; @!short bra done;"
        " poll: nanosleep.u32 500; ld.relaxed.gpu.global.s32 seen, [$0]; setp.lt.s32 short, seen, $1; @short bra poll;"
        " bra acquire; done: bar.warp.sync -1; }",
        "l,r",
        [counter, count],
    )
