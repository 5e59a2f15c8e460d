"""The main loop of a consumer warpgroup, which multiplies out 64 columns of each tile."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_init, warpgroup_mma_wait

from jax_hopper.kernels.matmul.sm90.narrow import weights, widening
from jax_hopper.kernels.matmul.sm90.narrow.stages import Stages, steps_of
from jax_hopper.kernels.matmul.sm90.narrow.stores import Stores
from jax_hopper.kernels.sm90 import fragments


@gluon.jit
def consume(stages: Stages, stores: Stores, handovers: gl.tuple, CONSUMER: gl.constexpr, CONFIG: gl.constexpr) -> None:
    DTYPE: gl.constexpr = stages.pipeline.buffers[1].dtype
    first_step = gl.to_tensor(0)
    tile = stages.receive_tile(first_step)
    while tile.row < tile.row_stop:
        columns = CONSUMER * fragments.ROWS + weights.columns(stages.format.bits, stages.transposed)
        offset = weights.offset(stages.pipeline.tile(first_step), CONSUMER, stages.format.bits, stages.transposed)
        sums, stop = fragments.zeros(CONFIG.block_m), first_step + steps_of(tile, CONFIG)
        if CONFIG.stream_k and tile.start > 0:
            sums = handovers[0].load(CONSUMER, 0, CONFIG.block_m)
        if stages.format.scales == "tile":
            words = stages.entries(first_step, columns, 0, CONFIG)
        for step in range(first_step, stop):
            stages.pipeline.consumer_wait(step)
            sums = _add_step(stages, step, offset, columns, sums, CONFIG)
            stages.pipeline.consumer_release(step)
        if CONFIG.stream_k and tile.stop < stores.schedule.k:
            handovers[0].send(CONSUMER, (sums,))
        else:
            if stages.format.scales == "tile":
                sums *= widening.factors(words, stages.format, DTYPE, sums)
            # The scales that a tile of zeros reads are another group's, and may be NaN.
            sums = gl.where(tile.start < tile.stop, sums, 0.0)
            stores.write(tile, tile.column + CONSUMER * fragments.ROWS, tile.column + columns, 0, sums)
        first_step = stop
        tile = stages.receive_tile(first_step)


@gluon.jit
def _add_step(
    stages: Stages, step: gl.tensor, offset: gl.tensor, columns: gl.tensor, sums: gl.tensor, CONFIG: gl.constexpr
) -> gl.tensor:
    """One piece is widened while the last is multiplied.

    If a product ran on into the next step, the assembler would await each at once.
    """
    PIECE: gl.constexpr = CONFIG.piece
    BY_RUN: gl.constexpr = stages.format.scales == "run"
    narrow, acc = stages.pipeline.tile(step), warpgroup_mma_init(sums)
    ahead = weights.load(narrow, offset, 0, PIECE, stages.format, stages.transposed)
    for start in gl.static_range(0, gl.constexpr(CONFIG.block_k), PIECE):
        if start % CONFIG.run == 0:
            words = stages.entries(step, columns, start // CONFIG.run, CONFIG)
        loaded, rows = ahead, stages.pipeline.tile(step, 1).slice(start, PIECE, 1).permute((1, 0))
        if start + PIECE < CONFIG.block_k:
            ahead = weights.load(narrow, offset, start + PIECE, PIECE, stages.format, stages.transposed)
        wide = fragments.as_lhs(widening.widen(loaded, words, stages.format, rows.dtype), rows)
        if BY_RUN and start % CONFIG.run == 0:
            acc = warpgroup_mma(wide, rows, gl.zeros_like(sums), use_acc=False, is_async=True)
        else:
            acc = warpgroup_mma(wide, rows, acc, is_async=True)
        if BY_RUN and (start + PIECE) % CONFIG.run == 0:
            sums += warpgroup_mma_wait(0, deps=[acc]) * widening.factors(words, stages.format, rows.dtype, sums)
        elif start + PIECE < CONFIG.block_k:
            warpgroup_mma_wait(1, deps=[acc])
        else:
            sums = warpgroup_mma_wait(0, deps=[acc])
    return sums
