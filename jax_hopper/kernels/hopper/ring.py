"""A ring of shared-memory slots through which some warps feed others."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from jax_hopper.kernels.hopper import cluster, ptx
from jax_hopper.kernels.hopper.aggregate import aggregate

_NOTE_WORDS = gl.constexpr(8)


@aggregate
class Ring:
    """Writers and readers each count the items that have passed: item `n` lives in slot `n % stages`.

    A slot holds one tile of each buffer and a note of up to eight integers, so that only the warp that plans the work
    needs to know what comes next. A writer calls `claim`, then `expect` or `publish`; a reader `wait`, then `release`.
    A writer that must edit what TMA loads has `expect` hold the item back, and calls `wait_for_held` and `publish`.
    """

    buffers: gl.tuple
    notes: gl.shared_memory_descriptor
    filled: gl.shared_memory_descriptor  # With one more, for an item that is held.
    emptied: gl.shared_memory_descriptor
    blocks: gl.constexpr  # Of a cluster whose writers fill each other's slots, and so wait for all its readers.

    @gluon.jit
    def over(
        buffers: gl.tuple, READING_WARPS: gl.constexpr, WRITING_WARPS: gl.constexpr = 1, BLOCKS: gl.constexpr = 1
    ) -> "Ring":
        STAGES: gl.constexpr = buffers[0].shape[0]
        notes = gl.allocate_shared_memory(gl.int32, [STAGES, _NOTE_WORDS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
        filled = mbarrier.allocate_mbarrier(STAGES + 1)
        mbarrier.init(filled.index(STAGES), count=1)
        emptied = mbarrier.allocate_mbarrier(STAGES)
        for slot in gl.static_range(STAGES):
            mbarrier.init(filled.index(slot), count=WRITING_WARPS)
            mbarrier.init(emptied.index(slot), count=BLOCKS * READING_WARPS)
        return Ring(buffers, notes, filled, emptied, BLOCKS)

    @gluon.jit
    def _slot(self, item: gl.tensor) -> gl.tensor:
        return (item.to(gl.uint32) % self.notes.shape[0]).to(gl.int32)

    @gluon.jit
    def _lap(self, item: gl.tensor) -> gl.tensor:
        return (item.to(gl.uint32) // self.notes.shape[0] & 1).to(gl.int32)

    @gluon.jit
    def _in_slot(self, memory: gl.shared_memory_descriptor, item: gl.tensor) -> gl.shared_memory_descriptor:
        if self.blocks == 1:
            return memory.index(self._slot(item))
        else:
            return cluster.own(memory.index(self._slot(item)), self.blocks)

    @gluon.jit
    def tile(self, item: gl.tensor, BUFFER: gl.constexpr = 0) -> gl.shared_memory_descriptor:
        return self.buffers[BUFFER].index(self._slot(item))

    @gluon.jit
    def lasting_tile(self, item: gl.tensor, step: gl.tensor, BUFFER: gl.constexpr = 0) -> gl.shared_memory_descriptor:
        """A tile that many steps use. Hoisted out of their loop, its `wgmma` descriptors would spill."""
        return self.buffers[BUFFER].index(self._slot(item) + ptx.opaque_zero(step))

    @gluon.jit
    def claim(self, item: gl.tensor, note: gl.tuple = ()) -> None:
        """Waits until the readers have left the slot, and writes its note."""
        ptx.wait(self._in_slot(self.emptied, item), self._lap(item) ^ 1)
        for word in gl.static_range(len(note)):
            ptx.store_word(self._in_slot(self.notes, item), word, note[word])

    @gluon.jit
    def expect(self, item: gl.tensor, BYTES: gl.constexpr, is_held: gl.tensor = False) -> gl.shared_memory_descriptor:
        """Returns the barrier for the TMA loads whose arrival publishes the item."""
        barrier = self.filled.index(gl.where(is_held, self.notes.shape[0], self._slot(item)))
        mbarrier.expect(barrier, BYTES)
        return barrier

    @gluon.jit
    def wait_for_held(self) -> None:
        barrier = self.filled.index(self.notes.shape[0])
        ptx.wait(barrier, gl.to_tensor(0))
        # An empty phase follows, so that the next held item has the same parity.
        ptx.arrive_as_warp(barrier)

    @gluon.jit
    def publish(self, item: gl.tensor) -> None:
        ptx.arrive_as_warp(self._in_slot(self.filled, item))

    @gluon.jit
    def wait(self, item: gl.tensor) -> None:
        ptx.wait(self._in_slot(self.filled, item), self._lap(item))

    @gluon.jit
    def note(self, item: gl.tensor, WORD: gl.constexpr) -> gl.tensor:
        return ptx.load_word(self._in_slot(self.notes, item), WORD)

    @gluon.jit
    def release(self, item: gl.tensor, condition: gl.tensor = True) -> None:
        if self.blocks == 1:
            ptx.arrive_as_warp(self.emptied.index(self._slot(item)), condition)
        else:
            cluster.arrive_in_all(self.emptied.index(self._slot(item)), self.blocks, condition)


@gluon.jit
def allocate_tiles(
    DTYPE: gl.constexpr, COUNT: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr
) -> gl.shared_memory_descriptor:
    """Tiles that both TMA and `wgmma` can address."""
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout.get_default_for([ROWS, COLUMNS], DTYPE)
    return gl.allocate_shared_memory(DTYPE, [COUNT, ROWS, COLUMNS], LAYOUT)
