"""The main loop of a computing warpgroup, which multiplies out 64 rows of each tile."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma, warpgroup_mma_init, warpgroup_mma_wait

from jax_hopper.kernels.hopper import cluster, fragments
from jax_hopper.kernels.matmul.hopper.pipe import Pipe, Place
from jax_hopper.kernels.matmul.hopper.results import Results

# For each warpgroup, the step at which it writes the rest of the last tile. By then the first half has left.
_PAUSES = gl.constexpr((3, 9))


@gluon.jit
def compute(pipe: Pipe, results: Results, GROUP: gl.constexpr, TILES: gl.constexpr) -> None:
    if TILES.cluster > 1:
        cluster.join()
    if pipe.ring.buffers[0].dtype.is_fp8():
        _sum_in_registers(pipe, results, GROUP)
    else:
        _sum_in_tensor_cores(pipe, results, GROUP)
    tma.store_wait(0)


@gluon.jit
def _sum_in_tensor_cores(pipe: Pipe, results: Results, GROUP: gl.constexpr) -> None:
    """Half of a tile is written at once, and half in a pause of the next, while the other warpgroup multiplies.

    That hides its arithmetic and spreads the writing, since all blocks end their tiles at about the same time.
    """
    step = gl.to_tensor(0)
    place = pipe.await_tile(step, GROUP)
    # Not `place` itself: Triton would then take `finished = place` for no change, and not carry it round the loop.
    finished = Place(step, step, step, step, (step, step))
    late, sums = fragments.zeros(results.columns), fragments.zeros(2 * results.columns)
    while place.steps > 0:
        stop = step + place.steps
        pause = gl.minimum(step + _PAUSES[GROUP], stop)
        terms = results.load_terms(finished, 1)
        running = _multiply(pipe, GROUP, step, (step, pause), warpgroup_mma_init(sums))
        if step > 0:
            results.write(finished, 1, late, terms)
        terms = results.load_terms(place, 0)
        sums = warpgroup_mma_wait(0, deps=[_multiply(pipe, GROUP, step, (pause, stop), running)])
        pipe.ring.release(stop - 1)
        early, late = fragments.halves(sums)
        results.write(place, 0, early, terms)
        finished, step = place, stop
        place = pipe.await_tile(step, GROUP)
    if step > 0:
        results.write(finished, 1, late, results.load_terms(finished, 1))


@gluon.jit
def _multiply(pipe: Pipe, GROUP: gl.constexpr, first: gl.tensor, span: gl.tuple, sums: gl.tensor) -> gl.tensor:
    """Some steps of the tile that begins at `first`. Leaves the last one's product running, and its slot held."""
    for step in range(span[0], span[1]):
        pipe.ring.wait(step)
        right = pipe.right(step, 0, sums.type.tensor_type.shape[1])
        sums = warpgroup_mma(pipe.left(step, GROUP), right, sums, use_acc=step > first, is_async=True)
        warpgroup_mma_wait(1, deps=[sums])
        pipe.ring.release(step - 1, step > first)
    return sums


@gluon.jit
def _sum_in_registers(pipe: Pipe, results: Results, GROUP: gl.constexpr) -> None:
    """The tensor cores keep too few bits of a float8 sum, so each step's is added to the rest outside them."""
    step = gl.to_tensor(0)
    place = pipe.await_tile(step, GROUP)
    while place.steps > 0:
        early, late = fragments.zeros(results.columns), fragments.zeros(results.columns)
        terms = results.load_terms(place, 0), results.load_terms(place, 1)
        for _ in range(place.steps):
            early = _add(early, _awaited(_start_float8(pipe, GROUP, step, 0, results.columns)))
            running = _start_float8(pipe, GROUP, step, results.columns, results.columns)
            # Beside a product, where its latency is hidden. There is always a next step, if only the note of the end.
            pipe.ring.wait(step + 1)
            part = _awaited(running)
            pipe.ring.release(step)
            late = _add(late, part)
            step += 1
        results.write(place, 0, early, terms[0])
        results.write(place, 1, late, terms[1])
        place = pipe.await_tile(step, GROUP)


@gluon.jit
def _start_float8(
    pipe: Pipe, GROUP: gl.constexpr, step: gl.tensor, COLUMN: gl.constexpr, COLUMNS: gl.constexpr
) -> gl.tensor:
    blank = gl.zeros([fragments.ROWS, COLUMNS], gl.float32, fragments.layout(COLUMNS, 32))
    return warpgroup_mma(pipe.left(step, GROUP), pipe.right(step, COLUMN, COLUMNS), blank, use_acc=False, is_async=True)


@gluon.jit
def _awaited(running: gl.tensor) -> gl.tensor:
    part = warpgroup_mma_wait(0, deps=[running])
    return gl.convert_layout(part, fragments.layout(part.shape[1]), assert_trivial=True)


@gluon.jit
def _add(sums: gl.tensor, part: gl.tensor) -> gl.tensor:
    """Unlike `+`, it cannot sink below the next product, which needs the registers of `part`."""
    return gl.inline_asm_elementwise("add.f32 $0, $1, $2;", "=f,f,f", [sums, part], gl.float32, is_pure=False, pack=1)
