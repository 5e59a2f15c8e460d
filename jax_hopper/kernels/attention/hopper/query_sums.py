"""The query gradient, which every tile of keys adds to.

It is summed in float32 in global memory, in the order in which threads hold it, so that each atomic addition is 16
bytes wide. A last small kernel puts it in order, scales it and rounds it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from jax_hopper.kernels.attention import statistics
from jax_hopper.kernels.attention.hopper.operands import Dense
from jax_hopper.kernels.attention.hopper.pipes import KEYS, PLACE, PRODUCT_GRADS, STEPS, Pipes
from jax_hopper.kernels.hopper import fragments
from jax_hopper.kernels.hopper.fragments import ROWS


@gluon.constexpr_function
def columns(size: int) -> int:
    return size + -size % 32


@gluon.jit
def _places(COLUMN: gl.constexpr, WIDTH: gl.constexpr) -> gl.tensor:
    return COLUMN * ROWS + gl.arange(0, ROWS * WIDTH, fragments.THREAD_ORDER)


@gluon.jit
def _add_part(
    pipes: Pipes,
    item: gl.tensor,
    step: gl.tensor,
    is_last: gl.tensor,
    sums: gl.tensor,
    COLUMN: gl.constexpr,
    COLUMNS: gl.constexpr,
) -> None:
    WIDTH: gl.constexpr = min(64, COLUMNS - COLUMN)
    # After the first part this wait returns at once, but it keeps the assembler from holding two parts in registers.
    pipes.grads.wait(step)
    first = sums + pipes.grads.note(step, PLACE).to(gl.int64) * COLUMNS
    grads = pipes.grads.tile(step, PRODUCT_GRADS).permute((1, 0))
    keys = pipes.tiles.lasting_tile(item, step, KEYS).slice(COLUMN, WIDTH, 1)
    part = warpgroup_mma(grads, keys, fragments.zeros(WIDTH), use_acc=False)
    if COLUMN + WIDTH == COLUMNS:
        pipes.grads.release(step)
        pipes.tiles.release(item, is_last)
    gl.atomic_add(first + _places(COLUMN, WIDTH), fragments.in_thread_order(part), sem="relaxed")


@gluon.jit
def add_query_grads(pipes: Pipes, sums: gl.tensor, SIZE: gl.constexpr) -> None:
    """The work of the backward kernel's third warpgroup."""
    step, item = gl.to_tensor(0), gl.to_tensor(0)
    pipes.tiles.wait(item)
    steps = pipes.tiles.note(item, STEPS)
    while steps > 0:
        for done in range(steps):
            for column in gl.static_range(0, columns(SIZE), 64):
                _add_part(pipes, item, step, done == steps - 1, sums, column, columns(SIZE))
            step += 1
        item += 1
        pipes.tiles.wait(item)
        steps = pipes.tiles.note(item, STEPS)


@gluon.jit
def hopper_attention_backward_finish(
    sums: gl.tensor, sizes: gl.tuple, scale: gl.tensor, query_grad: gl.tensor, SIZE: gl.constexpr
) -> None:
    length, heads, padded_length = sizes
    batch, head, row, place = statistics.locate(heads, padded_length)
    parts: gl.tuple = ()
    for column in gl.static_range(0, columns(SIZE), 64):
        parts += (gl.load(sums + place * columns(SIZE) + _places(column, min(64, columns(SIZE) - column))),)
    for part in gl.static_range(len(parts)):
        tile = fragments.from_thread_order(parts[part] * scale)
        Dense(query_grad, length, heads, SIZE).store(batch, row, head, 64 * part, tile)
