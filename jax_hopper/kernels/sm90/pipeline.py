"""A pipeline of shared-memory stages, through which producer warps feed consumer warps."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from jax_hopper.kernels.sm90 import cluster, ptx
from jax_hopper.kernels.sm90.aggregate import aggregate
from jax_hopper.kernels.sm90.tiles import Tile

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
    # For each stage that it is full, then one for an item that is held, and then for each stage that it is empty.
    barriers: gl.shared_memory_descriptor
    ctas: gl.constexpr  # In the cluster.
    is_shared: gl.constexpr  # Their producers write to each other's stages, and so wait for all their consumers.

    @gluon.jit
    def over(
        buffers: gl.tuple,
        CONSUMER_WARPS: gl.constexpr,
        PRODUCER_WARPS: gl.constexpr = 1,
        CTAS: gl.constexpr = 1,
        IS_SHARED: gl.constexpr = False,
    ) -> "Pipeline":
        return Pipeline.of_stages(buffers[0].shape[0], buffers, CONSUMER_WARPS, PRODUCER_WARPS, CTAS, IS_SHARED)

    @gluon.jit
    def of_stages(
        STAGES: gl.constexpr,
        buffers: gl.tuple,
        CONSUMER_WARPS: gl.constexpr,
        PRODUCER_WARPS: gl.constexpr,
        CTAS: gl.constexpr,
        IS_SHARED: gl.constexpr = False,
    ) -> "Pipeline":
        words = gl.allocate_shared_memory(gl.int32, [STAGES, _METADATA_WORDS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
        barriers = mbarrier.allocate_mbarrier(2 * STAGES + 1)
        mbarrier.init(barriers.index(STAGES), count=1)
        for stage in gl.static_range(STAGES):
            mbarrier.init(barriers.index(stage), count=PRODUCER_WARPS)
            mbarrier.init(barriers.index(STAGES + 1 + stage), count=(CTAS if IS_SHARED else 1) * CONSUMER_WARPS)
        return Pipeline(buffers, words, barriers, CTAS, IS_SHARED)

    @gluon.jit
    def stage(self, index: gl.tensor) -> gl.tensor:
        return (index.to(gl.uint32) % self.words.shape[0]).to(gl.int32)

    @gluon.jit
    def phase(self, index: gl.tensor) -> gl.tensor:
        return (index.to(gl.uint32) // self.words.shape[0] & 1).to(gl.int32)

    @gluon.jit
    def for_assembly(self, memory: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
        if self.ctas == 1:
            return memory
        else:
            return cluster.own(memory, self.ctas)

    @gluon.jit
    def full(self, index: gl.tensor) -> gl.shared_memory_descriptor:
        return self.barriers.index(self.stage(index))

    @gluon.jit
    def _empty(self, index: gl.tensor) -> gl.shared_memory_descriptor:
        return self.barriers.index(self.words.shape[0] + 1 + self.stage(index))

    @gluon.jit
    def tile(self, index: gl.tensor, BUFFER: gl.constexpr = 0) -> "Tile":
        return self.buffers[BUFFER].index(self.stage(index))

    @gluon.jit
    def resident_tile(self, index: gl.tensor, step: gl.tensor, BUFFER: gl.constexpr = 0) -> "Tile":
        """A tile that many steps use. Hoisted out of their loop, its `wgmma` descriptors would spill."""
        return self.buffers[BUFFER].index(self.stage(index) + ptx.opaque_zero(step))

    @gluon.jit
    def producer_acquire(self, index: gl.tensor, metadata: gl.tuple = ()) -> None:
        """Waits until the consumers have released the stage, and writes its metadata."""
        ptx.wait(self.for_assembly(self._empty(index)), self.phase(index) ^ 1)
        for word in gl.static_range(len(metadata)):
            ptx.store_word(self.for_assembly(self.words.index(self.stage(index))), word, metadata[word])

    @gluon.jit
    def producers_acquire(self, index: gl.tensor, metadata: gl.tuple) -> None:
        """For a warpgroup of producers, whose first warp alone writes the metadata."""
        if ptx.any_in_warp(ptx.warp_in_group() == 0) if len(metadata) > 0 else False:
            self.producer_acquire(index, metadata)
        else:
            self.producer_acquire(index)

    @gluon.jit
    def producer_expect_tx(
        self, index: gl.tensor, BYTES: gl.constexpr, is_held: gl.tensor = False
    ) -> gl.shared_memory_descriptor:
        """Returns the barrier for the TMA loads whose arrival commits the stage."""
        barrier = self.barriers.index(gl.where(is_held, self.words.shape[0], self.stage(index)))
        mbarrier.expect(barrier, BYTES)
        return barrier

    @gluon.jit
    def producer_wait_for_held(self) -> None:
        barrier = self.for_assembly(self.barriers.index(self.words.shape[0]))
        ptx.wait(barrier, gl.to_tensor(0))
        # An empty phase follows, so that the next held item has the same parity.
        ptx.arrive_as_warp(barrier)
        ptx.wait(barrier, gl.to_tensor(1))

    @gluon.jit
    def producer_commit(self, index: gl.tensor, byte_count: gl.tensor = None) -> None:
        """The stage may also wait for so many bytes for each warp."""
        if byte_count is None:
            ptx.arrive_as_warp(self.for_assembly(self.full(index)))
        else:
            ptx.expect_as_warp(self.for_assembly(self.full(index)), byte_count)

    @gluon.jit
    def producer_commit_if(self, index: gl.tensor, condition: gl.tensor) -> None:
        ptx.arrive_as_warp(self.for_assembly(self.full(index)), condition)

    @gluon.jit
    def consumer_wait(self, index: gl.tensor) -> None:
        ptx.wait(self.for_assembly(self.full(index)), self.phase(index))

    @gluon.jit
    def consumer_wait_if(self, index: gl.tensor, condition: gl.tensor) -> None:
        ptx.wait_if(self.for_assembly(self.full(index)), self.phase(index), condition)

    @gluon.jit
    def peek(self, index: gl.tensor) -> gl.tensor:
        return ptx.peek(self.for_assembly(self.full(index)), self.phase(index))

    @gluon.jit
    def is_full(self, index: gl.tensor) -> gl.tensor:
        """The whole warp gets one answer."""
        return not ptx.any_in_warp(~self.peek(index))

    @gluon.jit
    def metadata(self, index: gl.tensor, WORD: gl.constexpr) -> gl.tensor:
        return ptx.load_word(self.for_assembly(self.words.index(self.stage(index))), WORD)

    @gluon.jit
    def consumer_release(self, index: gl.tensor, condition: gl.tensor = True) -> None:
        if self.is_shared:
            cluster.arrive_in_all(self._empty(index), self.ctas, condition)
        else:
            ptx.arrive_as_warp(self.for_assembly(self._empty(index)), condition)


@gluon.jit
def wait_for_all(pipelines: gl.tuple, indices: gl.tuple) -> None:
    """As each one's `consumer_wait`, but their latencies overlap."""
    arguments: gl.tuple = ()
    for at in gl.static_range(len(pipelines)):
        arguments += (pipelines[at].for_assembly(pipelines[at].full(indices[at])), pipelines[at].phase(indices[at]))
    ptx.wait_for_all(arguments)
