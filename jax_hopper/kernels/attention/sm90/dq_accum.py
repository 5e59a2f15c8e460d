"""The dQ accumulator, which every tile of keys adds to.

It is float32 in global memory, in the order in which threads hold it, so that each atomic addition is 16 bytes wide.
The preprocess kernel zeroes it, and the postprocess kernel converts it to dQ. Where tiles are long, L2 has bandwidth to
spare, and `fuses_dq` gives both jobs to idle warps of the backward kernel. They zero a head's accumulator just before
its tiles begin, and convert it once those have ended. The postprocess kernel then converts only what is left.

Tiles wait for zeroing, which waits only for earlier tiles to be taken. Conversion waits for tiles, and nothing waits
for it. All work is taken from counters, so no CTA depends on one that has not started.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from jax_hopper.kernels.attention.preprocess import CONTROL_WORDS
from jax_hopper.kernels.attention.sm90 import backward_pipelines as at
from jax_hopper.kernels.attention.sm90.backward_pipelines import BackwardPipelines
from jax_hopper.kernels.common.strided import divide
from jax_hopper.kernels.sm90 import atomics, fragments
from jax_hopper.kernels.sm90.aggregate import aggregate
from jax_hopper.kernels.sm90.fragments import ROWS, WARP_ROWS
from jax_hopper.kernels.sm90.tile_scheduler import TileScheduler

# The control words go on with two work counters, and then two semaphores for each batch-head index.
_NEXT_ZEROED, _NEXT_CONVERTED, _ZEROED, _ADDED = (gl.constexpr(CONTROL_WORDS + word) for word in range(4))
STRIPS = gl.constexpr(ROWS.value // WARP_ROWS.value)
# A run of blocks with so many columns in all is worth two atomic operations.
_RUN_COLUMNS = gl.constexpr(256)


def control_words(batch_heads: int) -> int:
    return _ZEROED.value + 2 * batch_heads


@gluon.constexpr_function
def columns(size: int) -> int:
    return size + -size % 32


class DqLayout(NamedTuple):
    """The accumulator lies in blocks of 64 rows, by batch, head and position."""

    length: int
    heads: int
    blocks: int
    blocks_per_head: int
    blocks_per_batch_head: int
    scale: float
    size: gl.constexpr


@gluon.jit
def _block(accum: gl.tensor, layout: DqLayout, block: gl.tensor) -> gl.tensor:
    return accum + block.to(gl.int64) * (ROWS * columns(layout.size))


@gluon.jit
def _convert(
    accum: gl.tensor, grad: gl.tensor, layout: DqLayout, block: gl.tensor, strip: gl.tensor, COUNT: gl.constexpr
) -> None:
    """One warp puts `COUNT` strips of 16 rows in order, scales them and rounds them."""
    sequence, position = divide(block, layout.blocks_per_head)
    batch, head = divide(sequence, layout.heads)
    row = position * ROWS + strip * WARP_ROWS
    source = _block(accum, layout, block) + strip * fragments.STRIP_STRIDE
    target = grad + ((batch.to(gl.int64) * layout.length + row) * layout.heads + head) * layout.size
    stride = gl.to_tensor(layout.heads).to(gl.int64) * layout.size
    # Pointers that advance, unlike `Dense.store`, fit in the registers of a spare warp.
    for rows_left in range(layout.length - row, gl.maximum(layout.length - row - COUNT * WARP_ROWS, 0), -WARP_ROWS):
        for column in gl.static_range(0, columns(layout.size), 32):
            tile = fragments.load_strip(source + column * ROWS, 32) * layout.scale
            tile = fragments.for_wide_stores(tile.to(grad.dtype.element_ty))
            down = gl.arange(0, WARP_ROWS, gl.SliceLayout(1, tile.type.layout))[:, None]
            across = column + gl.arange(0, 32, gl.SliceLayout(0, tile.type.layout))[None, :]
            gl.store(target + down * stride + across, tile, (down < rows_left) & (across < layout.size))
        source += fragments.STRIP_STRIDE
        target += WARP_ROWS * stride


@aggregate
class DqAccum:
    base: gl.tensor
    layout: gl.tuple
    scheduler: TileScheduler

    @gluon.jit
    def semaphore(self, KIND: gl.constexpr, batch_head: gl.tensor) -> gl.tensor:
        return self.scheduler.counter + KIND + 2 * batch_head.to(gl.int64)

    @gluon.jit
    def runs_per_batch_head(self) -> gl.tensor:
        return gl.cdiv(self.layout.blocks_per_batch_head, _RUN_COLUMNS // columns(self.layout.size))

    @gluon.jit
    def add_part(
        self, pipelines: BackwardPipelines, work: gl.tensor, step: gl.tensor, is_last: gl.tensor, COLUMN: gl.constexpr
    ) -> None:
        COLUMNS: gl.constexpr = columns(self.layout.size)
        WIDTH: gl.constexpr = min(64, COLUMNS - COLUMN)
        # After the first part this returns at once, but it keeps the assembler from holding two parts in registers.
        pipelines.ds.consumer_wait(step)
        first = self.base + pipelines.ds.metadata(step, at.STATS_ROW).to(gl.int64) * COLUMNS
        grads = pipelines.ds.tile(step, at.DS).permute((1, 0))
        keys = pipelines.kv.resident_tile(work, step, at.KEYS).slice(COLUMN, WIDTH, 1)
        part = warpgroup_mma(grads, keys, fragments.zeros(WIDTH), use_acc=False)
        if COLUMN + WIDTH == COLUMNS:
            pipelines.ds.consumer_release(step)
            pipelines.kv.consumer_release(work, is_last)
        places = COLUMN * ROWS + gl.arange(0, ROWS * WIDTH, fragments.THREAD_ORDER)
        gl.atomic_add(first + places, fragments.in_thread_order(part), sem="relaxed")


@gluon.jit
def consumer(accum: DqAccum, pipelines: BackwardPipelines, CONFIG: gl.constexpr) -> None:
    """The work of the backward kernel's third warpgroup."""
    step, work = gl.to_tensor(0), gl.to_tensor(0)
    pipelines.kv.consumer_wait(work)
    steps = pipelines.kv.metadata(work, at.STEPS)
    while steps > 0:
        if CONFIG.fuses_dq:
            batch_head = pipelines.kv.metadata(work, at.BATCH_HEAD)
            atomics.wait(accum.semaphore(_ZEROED, batch_head), accum.runs_per_batch_head())
        for done in range(steps):
            for column in gl.static_range(0, columns(accum.layout.size), 64):
                accum.add_part(pipelines, work, step, done == steps - 1, column)
            step += 1
        if CONFIG.fuses_dq:
            atomics.signal(accum.semaphore(_ADDED, batch_head))
        work += 1
        pipelines.kv.consumer_wait(work)
        steps = pipelines.kv.metadata(work, at.STEPS)


@gluon.jit
def zero_ahead(accum: DqAccum) -> None:
    """The work of one warp, which keeps so little ahead of the tiles that L2 may still hold its zeros."""
    COLUMNS: gl.constexpr = columns(accum.layout.size)
    RUN: gl.constexpr = _RUN_COLUMNS // COLUMNS
    scheduler, blocks = accum.scheduler, accum.layout.blocks_per_batch_head
    places = gl.arange(0, 32 * ROWS, gl.BlockedLayout([4], [32], [1], [0]))
    batch_head, run = divide(atomics.fetch_add(scheduler.counter + _NEXT_ZEROED), accum.runs_per_batch_head())
    while batch_head < scheduler.heads:
        scheduler.wait_until_near(batch_head, gl.num_programs(0) // 8)
        first = _block(accum.base, accum.layout, batch_head * blocks + run * RUN)
        for part in range(gl.minimum(blocks - run * RUN, RUN) * (COLUMNS // 32)):
            gl.store(first + part * (32 * ROWS) + places, 0.0)
        atomics.signal(accum.semaphore(_ZEROED, batch_head))
        batch_head, run = divide(atomics.fetch_add(scheduler.counter + _NEXT_ZEROED), accum.runs_per_batch_head())


@gluon.jit
def convert_behind(accum: DqAccum, query_grad: gl.tensor) -> None:
    """The work of one warp, for as long as there are tiles that have not begun."""
    scheduler = accum.scheduler
    goes_on = gl.to_tensor(True)
    while goes_on:
        block = atomics.fetch_add(scheduler.counter + _NEXT_CONVERTED)
        goes_on = block < accum.layout.blocks
        if goes_on:
            batch_head = divide(block, accum.layout.blocks_per_batch_head)[0]
            atomics.wait(accum.semaphore(_ADDED, batch_head), STRIPS * scheduler.tiles_per_head)
            _convert(accum.base, query_grad, accum.layout, block, 0, STRIPS)
            goes_on = scheduler.is_valid(atomics.load(scheduler.counter))


@gluon.jit
def hopper_attention_backward_postprocess(
    accum: gl.tensor, control: gl.tensor, layout: DqLayout, query_grad: gl.tensor
) -> None:
    """Each of its CTAs is one warp. It goes backwards, to begin with the blocks that L2 still holds."""
    left = layout.blocks - gl.load(control + _NEXT_CONVERTED)
    for done in range(gl.program_id(0) // STRIPS, left, gl.num_programs(0) // STRIPS):
        _convert(accum, query_grad, layout, layout.blocks - 1 - done, gl.program_id(0) % STRIPS, 1)
