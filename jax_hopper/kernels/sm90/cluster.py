"""CTAs that share loads. The kernel is compiled as for lone CTAs, and `launch(..., cluster=)` joins them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def join() -> None:
    """Waits until every CTA's barriers are ready. Each warp of each CTA must call it, idle ones too."""
    gl.inline_asm("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;")


@gluon.jit
def rank(CTAS: gl.constexpr) -> gl.tensor:
    return gl.program_id(0) % CTAS


@gluon.jit
def own(memory: gl.shared_memory_descriptor, CTAS: gl.constexpr) -> gl.tensor:
    """Its address, for assembly. The one that Triton passes has lost its top byte, and so names the first CTA's."""
    return gl.inline_asm("mapa.shared::cluster.u32 $0, $1, $2;", "=r,r,r", [memory, rank(CTAS)], gl.int32)


@gluon.jit
def arrive_in_all(barrier: gl.shared_memory_descriptor, CTAS: gl.constexpr, condition: gl.tensor) -> None:
    """One arrival for each warp, at this barrier in every CTA."""
    gl.inline_asm(
        "{ .reg .pred sends; .reg .b32 lane, there; bar.warp.sync -1; mov.b32 lane, %laneid;"
        " setp.lt.and.u32 sends, lane, $1, $2; @sends mapa.shared::cluster.u32 there, $0, lane;"
        " @sends mbarrier.arrive.shared::cluster.b64 _, [there]; }",
        "r,n,b",
        [own(barrier, CTAS), CTAS, gl.to_tensor(condition)],
    )


@gluon.jit
def load_for_all(
    KERNEL: gl.constexpr,
    DESCRIPTOR: gl.constexpr,
    at: gl.tuple,
    barrier: gl.shared_memory_descriptor,
    tile: gl.shared_memory_descriptor,
    CTAS: gl.constexpr,
    condition: gl.tensor,
) -> None:
    """One warp's TMA load into `tile` in every CTA, which counts its bytes at each CTA's `barrier`.

    Assembly cannot be handed a descriptor, so it names the kernel's parameter. Descriptors of three axes must be the
    first parameters, of which each takes seven with its shape and strides, and `DESCRIPTOR` says which is meant.
    """
    gl.inline_asm(
        "{ .reg .pred leader; .reg .b64 map; .reg .b16 blocks; elect.sync _|leader, -1; and.pred leader, leader, $5;"
        + f" mov.b64 map, {KERNEL}_param_{7 * DESCRIPTOR}; cvta.param.u64 map, map; mov.b16 blocks, {2**CTAS - 1};"
        + " @leader cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [$0], [map, {$4, $3, $2}], [$1], blocks; }",
        "r,r,r,r,r,b",
        [own(tile, CTAS), own(barrier, CTAS), at[0], at[1], at[2], condition],
    )
