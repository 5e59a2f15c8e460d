"""CTAs that share loads or sums. The kernel is compiled as for lone CTAs, and `launch(..., cluster=)` joins them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from jax_hopper.kernels.sm90 import ptx
from jax_hopper.kernels.sm90.aggregate import aggregate


@gluon.jit
def join() -> None:
    """Waits until every CTA's barriers are ready. Each warp of each CTA must call it, idle ones too."""
    gl.inline_asm("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;")


@gluon.jit
def arrive() -> None:
    """The first half of `join`, for a warp that has work to do before it reaches another CTA."""
    gl.inline_asm("barrier.cluster.arrive.relaxed;")


@gluon.jit
def wait() -> None:
    gl.inline_asm("barrier.cluster.wait;")


@gluon.jit
def rank(CTAS: gl.constexpr) -> gl.tensor:
    """Read anew each time. One value for all roles may spill, and take all addresses out of uniform registers."""
    if CTAS == 1:
        return gl.to_tensor(0)
    else:
        return gl.inline_asm("mov.b32 $0, %cluster_ctarank;", "=r", result_types=gl.int32)


@gluon.jit
def own(memory: gl.shared_memory_descriptor, CTAS: gl.constexpr) -> gl.tensor:
    """Its address, for assembly. The one that Triton passes has lost its top byte, and so names the first CTA's."""
    return gl.inline_asm("mapa.shared::cluster.u32 $0, $1, $2;", "=r,r,r", [memory, rank(CTAS)], gl.int32)


@gluon.jit
def in_first(memory: gl.shared_memory_descriptor) -> gl.tensor:
    return gl.inline_asm("mapa.shared::cluster.u32 $0, $1, 0;", "=r,r", [memory], gl.int32)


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


@gluon.jit
def _in_partner(memory: gl.shared_memory_descriptor) -> gl.tensor:
    return gl.inline_asm("mapa.shared::cluster.u32 $0, $1, $2;", "=r,r,r", [memory, rank(2) ^ 1], gl.int32)


@gluon.jit
def copy_to_partner(
    source: gl.shared_memory_descriptor,
    offset: gl.tensor,
    target: gl.shared_memory_descriptor,
    barrier: gl.shared_memory_descriptor,
) -> None:
    """One warp fills the partner's `target` from that byte of `source` on, and counts the bytes at its `barrier`."""
    BYTES: gl.constexpr = target.nbytes_per_cta
    gl.inline_asm(
        "{ .reg .pred leader; elect.sync _|leader, -1;"
        " @leader cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes"
        f" [$1], [$0], {BYTES}, [$2]; }}",
        "r,r,r",
        [own(source, 2) + offset, _in_partner(target), _in_partner(barrier)],
    )


@aggregate
class Channel:
    """Carries words, none negative, from one warp of the first CTA of a pair to the same warp of the second."""

    word: gl.shared_memory_descriptor
    barrier: gl.shared_memory_descriptor  # In the second CTA, that the word has come. In the first, that it was read.

    @gluon.jit
    def allocate() -> "Channel":
        barrier = mbarrier.allocate_mbarrier()
        mbarrier.init(barrier, count=1)
        return Channel(gl.allocate_shared_memory(gl.int32, [1], gl.SwizzledSharedLayout(1, 1, 1, [0])), barrier)

    @gluon.jit
    def from_first(self, index: gl.tensor, word: gl.tensor) -> gl.tensor:
        barrier = own(self.barrier, 2)
        if rank(2) == 0:
            ptx.wait(barrier, index & 1 ^ 1)
            gl.inline_asm(
                "{ .reg .pred leader; elect.sync _|leader, -1;"
                " @leader st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [$0], $2, [$1]; }",
                "r,r,r",
                [_in_partner(self.word), _in_partner(self.barrier), word],
            )
        else:
            ptx.expect_as_warp(barrier, 4)
            ptx.wait(barrier, index & 1)
            word = ptx.load_word(own(self.word, 2), 0)
            # Unless the arrival depends on it, the next word can come before `wgmma` lets this load run.
            gl.inline_asm(
                "{ .reg .pred leader; bar.warp.sync -1; elect.sync _|leader, -1; setp.ge.and.s32 leader, $1, 0, leader;"
                " @leader mbarrier.arrive.shared::cluster.b64 _, [$0]; }",
                "r,r",
                [_in_partner(self.barrier), word],
            )
        return word
