"""The main loop of a consumer warpgroup, which multiplies out 64 rows of each tile."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma, warpgroup_mma_init, warpgroup_mma_wait

from jax_hopper.kernels.matmul.sm90 import block_scales
from jax_hopper.kernels.matmul.sm90.pullback import PullbackStores
from jax_hopper.kernels.matmul.sm90.stages import OutputTile, Stages
from jax_hopper.kernels.matmul.sm90.stores import Stores
from jax_hopper.kernels.sm90 import cluster, fragments, ptx

# For each warpgroup, the step at which it writes the rest of the last tile. By then the first half has left.
_PAUSES = gl.constexpr((3, 9))


@gluon.jit
def consumer(stages: Stages, stores: Stores, exchanges: gl.tuple, CONSUMER: gl.constexpr, CONFIG: gl.constexpr) -> None:
    if CONFIG.is_strip:
        stores.prefetch()
    if CONFIG.ctas > 1:
        cluster.join()
    if stages.pipeline.buffers[0].dtype.is_fp8():
        _sum_in_registers(stages, stores, exchanges, CONSUMER, CONFIG)
    elif isinstance(stores, PullbackStores):
        _sum_beside_pieces(stages, stores, CONSUMER)
    else:
        _sum_in_tensor_cores(stages, stores, exchanges, CONSUMER, CONFIG)
    tma.store_wait(0)


@gluon.jit
def _sum_in_tensor_cores(
    stages: Stages, stores: Stores, exchanges: gl.tuple, CONSUMER: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    """Half of a tile is written at once, and half in a pause of the next, while the other warpgroup multiplies.

    That hides its arithmetic and spreads the writing, since all CTAs end their tiles at about the same time.
    """
    step = gl.to_tensor(0)
    out = stages.receive_tile(step, CONSUMER)
    # Not `out` itself: Triton would then take `finished = out` for no change, and not carry it round the loop.
    finished = OutputTile(step, step, step, step, (step, step), step > 0, step > 0)
    late, acc = fragments.zeros(stores.columns), fragments.zeros(2 * stores.columns)
    while out.steps > 0:
        stop = step + out.steps
        pause = gl.minimum(step + _PAUSES[CONSUMER], stop)
        operands = stores.load_operands(finished, 1)
        if CONFIG.stream_k:
            # If loaded sums could skip the first loop, the assembler would await each product at once.
            gl.assume(pause > step)
            if out.resumes:
                acc = exchanges[0].load(CONSUMER, 0, 2 * stores.columns)
        running = _multiply(stages, CONSUMER, step, out.resumes, (step, pause), warpgroup_mma_init(acc))
        if step > 0 and not finished.is_sent:
            stores.write(finished, 1, late, operands)
        operands = stores.load_operands(out, 0)
        acc = warpgroup_mma_wait(0, deps=[_multiply(stages, CONSUMER, step, out.resumes, (pause, stop), running)])
        stages.pipeline.consumer_release(stop - 1)
        early, late = fragments.halves(acc)
        if stages.cuts_tiles and out.is_sent:
            exchanges[0].send(CONSUMER, (early, late))
        else:
            if CONFIG.cluster_k > 1:
                early, late = exchanges[0].add_others((early, late))
            stores.write(out, 0, early, operands)
        if CONFIG.cluster_k > 1:
            # No tile follows. Carried round the loop, the old sums would keep their registers beside the new.
            acc = fragments.zeros(2 * stores.columns)
        finished, step = out, stop
        out = stages.receive_tile(step, CONSUMER)
    if step > 0 and not finished.is_sent:
        stores.write(finished, 1, late, stores.load_operands(finished, 1))


@gluon.jit
def _sum_beside_pieces(stages: Stages, stores: PullbackStores, CONSUMER: gl.constexpr) -> None:
    """Spreads a tile's epilogue evenly over the next tile. After the last, that is one of no steps."""
    PIECES: gl.constexpr = 2 * stores.staging.shape[0]
    DTYPE: gl.constexpr = stores.staging.dtype
    step, is_last = gl.to_tensor(0), gl.to_tensor(False)
    finished = OutputTile(step, step, step, step, (step, step), is_last, is_last)
    late, acc = fragments.pack(fragments.zeros(stores.columns), DTYPE), fragments.zeros(2 * stores.columns)
    while not is_last:
        out = stages.receive_tile(step, CONSUMER)
        is_last, done, running, loaded = out.steps == 0, step, warpgroup_mma_init(acc), stores.nothing_loaded()
        for piece in range(-2, PIECES):
            stop = step + gl.cdiv(out.steps * (piece + 3), PIECES + 2)
            running, done = _multiply(stages, CONSUMER, step, False, (done, stop), running), stop
            if piece == PIECES // 2:
                # The zero keeps it packed until now.
                stores.stage(fragments.unpack(late | ptx.opaque_zero(piece), DTYPE))
            loaded = stores.take_turn(finished, piece, loaded)
        acc = warpgroup_mma_wait(0, deps=[running])
        stages.pipeline.consumer_release(done - 1, not is_last)
        early, second = fragments.halves(acc)
        stores.stage(early.to(DTYPE))
        finished, late, step = out, fragments.pack(second, DTYPE), done


@gluon.jit
def _multiply(
    stages: Stages, CONSUMER: gl.constexpr, first: gl.tensor, resumes: gl.tensor, span: gl.tuple, acc: gl.tensor
) -> gl.tensor:
    """Some steps of the tile that begins at `first`. Leaves the last one's product running, and its stage held."""
    for step in range(span[0], span[1]):
        stages.wait(step)
        rhs = stages.rhs(step, 0, acc.type.tensor_type.shape[1])
        acc = warpgroup_mma(stages.lhs(step, CONSUMER), rhs, acc, use_acc=(step > first) | resumes, is_async=True)
        warpgroup_mma_wait(1, deps=[acc])
        stages.pipeline.consumer_release(step - 1, step > first)
    return acc


@gluon.jit
def _sum_in_registers(
    stages: Stages, stores: Stores, exchanges: gl.tuple, CONSUMER: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    """The tensor cores keep too few bits of a float8 sum, so each step's is added to the rest outside them."""
    step = gl.to_tensor(0)
    out = stages.receive_tile(step, CONSUMER)
    while out.steps > 0:
        early, late = fragments.zeros(stores.columns), fragments.zeros(stores.columns)
        operands = stores.load_operands(out, 0), stores.load_operands(out, 1)
        if CONFIG.stream_k and out.resumes:
            early = exchanges[0].load(CONSUMER, 0, stores.columns)
            late = exchanges[0].load(CONSUMER, stores.columns, stores.columns)
        for _ in range(out.steps):
            if len(CONFIG.scale_words) > 0:
                early, late = _add_scaled_step(stages, CONSUMER, step, early, late)
            else:
                early = _add(early, _awaited(_start_float8(stages, CONSUMER, step, 0, stores.columns)))
                running = _start_float8(stages, CONSUMER, step, stores.columns, stores.columns)
                # Beside a product, which hides its latency. There is always a next step, if only to mark the end.
                stages.pipeline.consumer_wait(step + 1)
                part = _awaited(running)
                stages.pipeline.consumer_release(step)
                late = _add(late, part)
            step += 1
        if stages.cuts_tiles and out.is_sent:
            exchanges[0].send(CONSUMER, (early, late))
        else:
            if CONFIG.cluster_k > 1:
                early, late = exchanges[0].add_others((early, late))
            stores.write(out, 0, early, operands[0])
            stores.write(out, 1, late, operands[1])
        out = stages.receive_tile(step, CONSUMER)


@gluon.jit
def _add_scaled_step(
    stages: Stages, CONSUMER: gl.constexpr, step: gl.tensor, early: gl.tensor, late: gl.tensor
) -> tuple[gl.tensor, gl.tensor]:
    COLUMNS: gl.constexpr = early.shape[1]
    running = _start_float8(stages, CONSUMER, step, 0, COLUMNS)
    factors = block_scales.of_rows(stages.pipeline, step, CONSUMER, early)
    part = warpgroup_mma_wait(0, deps=[running])
    early = block_scales.add(early, part, factors, stages.pipeline, step, 0)
    # It never uses `part`. But the assembler must then give it those registers, where others would spill.
    lhs, rhs = stages.lhs(step, CONSUMER), stages.rhs(step, COLUMNS, COLUMNS)
    running = warpgroup_mma(lhs, rhs, part, use_acc=step < 0, is_async=True)
    stages.pipeline.consumer_wait(step + 1)
    late = block_scales.add(late, warpgroup_mma_wait(0, deps=[running]), factors, stages.pipeline, step, 1)
    stages.pipeline.consumer_release(step)
    return early, late


@gluon.jit
def _start_float8(
    stages: Stages, CONSUMER: gl.constexpr, step: gl.tensor, COLUMN: gl.constexpr, COLUMNS: gl.constexpr
) -> gl.tensor:
    blank = gl.zeros([fragments.ROWS, COLUMNS], gl.float32, fragments.layout(COLUMNS, 32))
    lhs, rhs = stages.lhs(step, CONSUMER), stages.rhs(step, COLUMN, COLUMNS)
    return warpgroup_mma(lhs, rhs, blank, use_acc=False, is_async=True)


@gluon.jit
def _awaited(running: gl.tensor) -> gl.tensor:
    part = warpgroup_mma_wait(0, deps=[running])
    return gl.convert_layout(part, fragments.layout(part.shape[1]), assert_trivial=True)


@gluon.jit
def _add(acc: gl.tensor, part: gl.tensor) -> gl.tensor:
    """Unlike `+`, it cannot sink below the next product, which needs the registers of `part`."""
    return gl.inline_asm_elementwise("add.f32 $0, $1, $2;", "=f,f,f", [acc, part], gl.float32, is_pure=False, pack=1)
