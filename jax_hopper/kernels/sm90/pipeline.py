"""A pipeline of shared-memory stages, through which producer warps feed consumer warps."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from jax_hopper.kernels.sm90 import cluster, ptx
from jax_hopper.kernels.sm90.aggregate import aggregate

_METADATA_WORDS = gl.constexpr(8)


@aggregate
class Pipeline:
    """Producers and consumers each count what has passed: item `index` lives in stage `index % stages`.

    A stage holds one tile of each buffer and up to eight integers of metadata, so that only the producer needs to know
    what comes next. A producer acquires a stage, and then commits it or has TMA do so. A consumer waits, then releases.
    A producer that must edit what TMA loads holds the stage back, waits for the loads itself, and then commits.
    """

    buffers: gl.tuple
    words: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor  # With one more, for an item that is held.
    empty: gl.shared_memory_descriptor
    ctas: gl.constexpr  # Of a cluster whose producers fill each other's stages, and so wait for all its consumers.

    @gluon.jit
    def over(
        buffers: gl.tuple, CONSUMER_WARPS: gl.constexpr, PRODUCER_WARPS: gl.constexpr = 1, CTAS: gl.constexpr = 1
    ) -> "Pipeline":
        STAGES: gl.constexpr = buffers[0].shape[0]
        words = gl.allocate_shared_memory(gl.int32, [STAGES, _METADATA_WORDS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
        full = mbarrier.allocate_mbarrier(STAGES + 1)
        mbarrier.init(full.index(STAGES), count=1)
        empty = mbarrier.allocate_mbarrier(STAGES)
        for stage in gl.static_range(STAGES):
            mbarrier.init(full.index(stage), count=PRODUCER_WARPS)
            mbarrier.init(empty.index(stage), count=CTAS * CONSUMER_WARPS)
        return Pipeline(buffers, words, full, empty, CTAS)

    @gluon.jit
    def _stage(self, index: gl.tensor) -> gl.tensor:
        return (index.to(gl.uint32) % self.words.shape[0]).to(gl.int32)

    @gluon.jit
    def _phase(self, index: gl.tensor) -> gl.tensor:
        return (index.to(gl.uint32) // self.words.shape[0] & 1).to(gl.int32)

    @gluon.jit
    def _in_stage(self, memory: gl.shared_memory_descriptor, index: gl.tensor) -> gl.shared_memory_descriptor:
        if self.ctas == 1:
            return memory.index(self._stage(index))
        else:
            return cluster.own(memory.index(self._stage(index)), self.ctas)

    @gluon.jit
    def tile(self, index: gl.tensor, BUFFER: gl.constexpr = 0) -> gl.shared_memory_descriptor:
        return self.buffers[BUFFER].index(self._stage(index))

    @gluon.jit
    def resident_tile(self, index: gl.tensor, step: gl.tensor, BUFFER: gl.constexpr = 0) -> gl.shared_memory_descriptor:
        """A tile that many steps use. Hoisted out of their loop, its `wgmma` descriptors would spill."""
        return self.buffers[BUFFER].index(self._stage(index) + ptx.opaque_zero(step))

    @gluon.jit
    def producer_acquire(self, index: gl.tensor, metadata: gl.tuple = ()) -> None:
        """Waits until the consumers have released the stage, and writes its metadata."""
        ptx.wait(self._in_stage(self.empty, index), self._phase(index) ^ 1)
        for word in gl.static_range(len(metadata)):
            ptx.store_word(self._in_stage(self.words, index), word, metadata[word])

    @gluon.jit
    def producer_expect_tx(
        self, index: gl.tensor, BYTES: gl.constexpr, is_held: gl.tensor = False
    ) -> gl.shared_memory_descriptor:
        """Returns the barrier for the TMA loads whose arrival commits the stage."""
        barrier = self.full.index(gl.where(is_held, self.words.shape[0], self._stage(index)))
        mbarrier.expect(barrier, BYTES)
        return barrier

    @gluon.jit
    def producer_wait_for_held(self) -> None:
        barrier = self.full.index(self.words.shape[0])
        ptx.wait(barrier, gl.to_tensor(0))
        # An empty phase follows, so that the next held item has the same parity.
        ptx.arrive_as_warp(barrier)

    @gluon.jit
    def producer_commit(self, index: gl.tensor) -> None:
        ptx.arrive_as_warp(self._in_stage(self.full, index))

    @gluon.jit
    def consumer_wait(self, index: gl.tensor) -> None:
        ptx.wait(self._in_stage(self.full, index), self._phase(index))

    @gluon.jit
    def metadata(self, index: gl.tensor, WORD: gl.constexpr) -> gl.tensor:
        return ptx.load_word(self._in_stage(self.words, index), WORD)

    @gluon.jit
    def consumer_release(self, index: gl.tensor, condition: gl.tensor = True) -> None:
        if self.ctas == 1:
            ptx.arrive_as_warp(self.empty.index(self._stage(index)), condition)
        else:
            cluster.arrive_in_all(self.empty.index(self._stage(index)), self.ctas, condition)


@gluon.jit
def allocate_tiles(
    DTYPE: gl.constexpr, COUNT: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr
) -> gl.shared_memory_descriptor:
    """Tiles that both TMA and `wgmma` can address."""
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout.get_default_for([ROWS, COLUMNS], DTYPE)
    return gl.allocate_shared_memory(DTYPE, [COUNT, ROWS, COLUMNS], LAYOUT)
