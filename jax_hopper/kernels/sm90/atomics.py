"""Counters and semaphores in global memory, through which CTAs share out work and signal its end.

A semaphore has 64 bits: tickets taken in the upper half, and signals in the lower. It is read with relaxed loads, since
all that an acquiring one adds on Hopper is to empty L1. So what it guards must be reached past L1, by atomics or `.cg`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

SEMAPHORE_WORDS = gl.constexpr(2)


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
def take_ticket(semaphore: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Gives the whole warp the numbers of earlier tickets and of signals."""
    return gl.inline_asm(
        "{ .reg .pred leader; .reg .b32 low, high; .reg .b64 old; mov.b32 low, %laneid; setp.eq.b32 leader, low, 0;"
        " mov.b64 old, 0; @leader atom.relaxed.gpu.global.add.u64 old, [$2], 0x100000000; mov.b64 {low, high}, old;"
        " shfl.sync.idx.b32 $0, high, 0, 31, -1; shfl.sync.idx.b32 $1, low, 0, 31, -1; }",
        "=r,=r,l",
        [semaphore],
        (gl.int32, gl.int32),
    )


@gluon.jit
def signal(semaphore: gl.tensor) -> None:
    """Once for the warp, when every CTA can see the writes that it has made or has waited for."""
    gl.inline_asm(
        "{ .reg .pred leader; bar.warp.sync -1; elect.sync _|leader, -1;"
        " @leader red.release.gpu.global.add.u64 [$0], 1; }",
        "l",
        [semaphore],
    )


@gluon.jit
def wait(semaphore: gl.tensor, signals: gl.tensor) -> None:
    gl.inline_asm(
        "{ .reg .pred short; .reg .b32 seen; .reg .b64 both; poll: ld.relaxed.gpu.global.u64 both, [$0];"
        " cvt.u32.u64 seen, both; setp.lt.s32 short, seen, $1; @short bra poll; bar.warp.sync -1; }",
        "l,r",
        [semaphore, signals],
    )


@gluon.jit
def reset(semaphore: gl.tensor) -> None:
    gl.inline_asm("st.relaxed.gpu.global.u64 [$0], 0;", "l", [semaphore])


@gluon.jit
def try_wait(semaphore: gl.tensor, signals: gl.tensor, polls: gl.tensor) -> gl.tensor:
    """As `wait`, but it gives up after so many polls. Gives the whole warp 1 if the signals came, and else 0."""
    return gl.inline_asm(
        "{ .reg .pred short, again; .reg .b32 seen, left; .reg .b64 both; mov.b32 left, $3;"
        " poll: ld.relaxed.gpu.global.u64 both, [$1]; cvt.u32.u64 seen, both; setp.lt.s32 short, seen, $2;"
        " sub.s32 left, left, 1; setp.gt.and.s32 again, left, 0, short; @again bra poll;"
        " vote.sync.any.pred short, short, -1; selp.b32 $0, 0, 1, short; }",
        "=r,l,r,r",
        [semaphore, gl.to_tensor(signals), polls],
        gl.int32,
    )
