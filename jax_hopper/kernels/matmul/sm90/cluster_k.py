"""Split-K within a cluster, which takes one tile. Its first CTA adds up the sums of the others, in order of rank.

They come through distributed shared memory. A cluster's CTAs are resident together, so the wait cannot deadlock.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from jax_hopper.kernels.matmul.sm90 import partial_sums
from jax_hopper.kernels.sm90 import cluster, ptx
from jax_hopper.kernels.sm90.aggregate import aggregate


@aggregate
class Reduction:
    """For a CTA of one consumer. Only the warps that have some of the result's rows take part."""

    parts: gl.shared_memory_descriptor  # One for each CTA but the first.
    barrier: gl.shared_memory_descriptor
    ctas: gl.constexpr
    threads: gl.constexpr
    half_bytes: gl.constexpr

    @gluon.jit
    def allocate(CONFIG: gl.constexpr) -> "Reduction":
        SHAPE: gl.constexpr = [CONFIG.cluster_k - 1, CONFIG.summed_rows * CONFIG.block_n]
        parts = gl.allocate_shared_memory(gl.float32, SHAPE, gl.SwizzledSharedLayout(1, 1, 1, [0]))
        barrier = mbarrier.allocate_mbarrier()
        mbarrier.init(barrier, count=4)
        return Reduction(parts, barrier, CONFIG.cluster_k, 2 * CONFIG.summed_rows, 2 * SHAPE[1])

    @gluon.jit
    def send(self, _: gl.constexpr, halves: gl.tuple) -> None:
        part = cluster.in_first(self.parts) + (cluster.rank(self.ctas) - 1) * 2 * self.half_bytes
        barrier = cluster.in_first(self.barrier)
        for index in gl.static_range(2):
            partial_sums.store_in_cluster(part + index * self.half_bytes, halves[index], barrier, self.threads)

    @gluon.jit
    def add_others(self, halves: gl.tuple) -> gl.tuple:
        (early, late), barrier, parts = halves, cluster.in_first(self.barrier), cluster.in_first(self.parts)
        ptx.expect_as_warp(barrier, (self.ctas - 1) * 2 * self.half_bytes // 4)
        ptx.wait(barrier, gl.to_tensor(0))
        for other in range(self.ctas - 1):
            early += partial_sums.load_shared(parts + 2 * other * self.half_bytes, early, self.threads)
            late += partial_sums.load_shared(parts + (2 * other + 1) * self.half_bytes, late, self.threads)
        return early, late
