"""The semaphores through which tiles of keys add to each block of the dQ accumulator.

Each tile that visits a block has a rank there. The first stores its part, and the last converts the sum to dQ, so the
accumulator is neither zeroed before the kernel nor converted after it. Ranks are tickets, taken on arrival. The others
then wait only for the first, and the last for all. With `orders_dq`, ranks follow the keys and each waits for the one
before, which makes dQ reproducible.

A tile waits only for earlier tickets, or for tiles that were taken from the counter before it, so none waits for a CTA
that has not started. One warp acquires ahead of the dQ consumer and one releases behind it, to hide L2's latency.
"""

from typing import NamedTuple

import jax.numpy as jnp
from triton import cdiv
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jax_hopper.kernels.attention import block_mask, block_sparsity
from jax_hopper.kernels.attention.block_mask import BlockMask
from jax_hopper.kernels.attention.dense_mask import EMPTY
from jax_hopper.kernels.attention.lookups import look_up
from jax_hopper.kernels.attention.sm90 import backward_pipelines as at
from jax_hopper.kernels.attention.sm90.backward_pipelines import BackwardPipelines
from jax_hopper.kernels.attention.sm90.config import BackwardConfig
from jax_hopper.kernels.attention.summaries import Summary
from jax_hopper.kernels.common.strided import Strided, address, strided
from jax_hopper.kernels.sm90 import atomics
from jax_hopper.kernels.sm90.fragments import ROWS
from jax_hopper.spec.attention.params import DQ_ACCUM, BackwardSpec, lengths


class Visits(NamedTuple):
    """Which tiles of keys come to each block of queries."""

    window: BlockMask
    counts: Strided | None  # If the window does not tell.
    ranks: Strided | None  # Likewise, by block and tile, if they are in order.
    heads: int
    blocks_per_head: int
    # In a ring, 1 if an earlier call has begun the accumulator, and 1 if a later one converts it.
    earlier: int
    later: int


def visits_of(summary: Summary, spec: BackwardSpec, config: BackwardConfig) -> Visits:
    options, inputs, counts, ranks = spec.options, spec.inputs, None, None
    sizes = lengths(options, inputs)
    if block_sparsity.is_traced(spec.options, inputs):
        is_visited = block_sparsity.classify(summary, options, inputs, config.tile) != EMPTY.value
        sums = is_visited.sum(-1, dtype=jnp.int32)[..., None, :]
        # Padded as in `block_lists`.
        counts = strided(jnp.pad(sums, [(0, 0)] * (sums.ndim - 1) + [(0, -sums.shape[-1] % 8)]), spec.batch)
        if config.orders_dq:
            ranks = strided(jnp.cumsum(is_visited, -1, jnp.int32) - 1, spec.batch)
    window = BlockMask(*sizes, *block_sparsity.window(options, *sizes), None, None, None, None, None)
    blocks = inputs.query.shape[-2], cdiv(sizes[0], config.block_m)
    return Visits(window, counts, ranks, *blocks, int(spec.dq_accum is not None), int(DQ_ACCUM in spec.wanted))


def may_miss_blocks(visits: Visits) -> bool:
    queries, keys, left, right = visits.window[:4]
    return visits.counts is not None or right < 0 or queries - 1 - left >= keys


@gluon.jit
def visitors(
    visits: Visits, batch: gl.tensor, head: gl.tensor, position: gl.tensor, BLOCK_N: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """For the block at that position in its head, the window's first tile, and how many tiles come."""
    first, count = block_mask.visible_range(visits.window, batch, head, position, ROWS, BLOCK_N)
    if visits.counts is not None:
        count = look_up(visits.counts, batch, head, position)
    return first, count


@gluon.jit
def _acquire(semaphore: gl.tensor, visits: Visits, place: gl.tuple, CONFIG: gl.constexpr) -> gl.tensor:
    """Waits until the tile may add to the block, and gives its duties there."""
    batch, head, position, tile = place
    first, count = visitors(visits, batch, head, position, CONFIG.tile[1])
    if not CONFIG.orders_dq:
        rank, signals = atomics.take_ticket(semaphore)
    elif visits.ranks is None:
        rank, signals = tile - first, 0
    else:
        rank, signals = gl.load(address(visits.ranks, batch, head, position, tile)), 0
    is_last = rank == count + visits.later - 1
    needed = CONFIG.ctas * gl.where(is_last | CONFIG.orders_dq, rank, gl.minimum(rank, 1 - visits.earlier))
    if signals < needed:
        atomics.wait(semaphore, needed)
    return gl.where(rank + visits.earlier == 0, at.STORES, 0) | gl.where(is_last, at.CONVERTS, 0)


@gluon.jit
def acquirer(pipelines: BackwardPipelines, semaphores: gl.tensor, visits: Visits, CONFIG: gl.constexpr) -> None:
    """The work of one warp. If it took a CTA's tickets in another order than its steps, CTAs could deadlock."""
    kv, qdo = pipelines.kv, pipelines.qdo
    step, work = gl.to_tensor(0), gl.to_tensor(0)
    pipelines.join()
    steps = pipelines.wait_for_tile(work)
    while steps > 0:
        batch, tile = kv.metadata(work, at.BATCH), kv.metadata(work, at.FIRST_KEY) // CONFIG.tile[1]
        scale = kv.metadata(work, at.SCALE)
        kv.consumer_release(work)
        for _ in range(steps):
            qdo.consumer_wait(step)
            head, row = qdo.metadata(step, at.QUERY_HEAD), qdo.metadata(step, at.FIRST_QUERY)
            is_empty = qdo.metadata(step, at.IS_EMPTY) != 0
            # Always true, but the release then waits for the loads.
            qdo.consumer_release(step, (head | row | is_empty.to(gl.int32)) >= 0)
            block = (batch * visits.heads + head) * visits.blocks_per_head + row // ROWS
            duties = at.STORES | at.CONVERTS
            if is_empty:
                # As the only tile of rows past the end, it touches no memory.
                row = visits.window.rows
            elif pipelines.rank() == 0:
                semaphore = semaphores + atomics.SEMAPHORE_WORDS * block
                duties = _acquire(semaphore, visits, (batch, head, row // ROWS, tile), CONFIG)
            duties = pipelines.from_first(at.STEP_DUTIES, step, duties)
            pipelines.acquired.producer_acquire(step, (row, batch, head, scale, block, duties))
            pipelines.acquired.producer_commit(step)
            step += 1
        work += 1
        steps = pipelines.wait_for_tile(work)
    pipelines.acquired.producer_acquire(step, (0, 0, 0, 0, -1))
    pipelines.acquired.producer_commit(step)
    pipelines.join()


@gluon.jit
def releaser(pipelines: BackwardPipelines, semaphores: gl.tensor) -> None:
    """The work of one warp, whose signals wait for the dQ consumer's additions to reach L2."""
    step = gl.to_tensor(0)
    pipelines.join()
    pipelines.acquired.consumer_wait(step)
    while pipelines.acquired.metadata(step, at.BLOCK) >= 0:
        block, duties = pipelines.acquired.metadata(step, at.BLOCK), pipelines.acquired.metadata(step, at.DUTIES)
        pipelines.added.consumer_wait(step)
        pipelines.acquired.consumer_release(step)
        if duties & at.CONVERTS == 0:
            atomics.signal(semaphores + atomics.SEMAPHORE_WORDS * block)
        step += 1
        pipelines.acquired.consumer_wait(step)
    pipelines.join()
