"""The query gradient, which every tile of keys adds to.

It is summed in float32 in global memory, in the order in which threads hold it, so that each atomic addition is 16
bytes wide. The sums must be cleared before, and rounded after. Where tiles are long, L2 has bandwidth to spare, and the
backward kernel's idle warps do both in the background: they clear a problem's sums just before its tiles begin, and
round them once those have ended. A last small kernel rounds whatever is left.

Tiles wait for clearing, which waits only for earlier tickets to be taken. Rounding waits for tiles, and nothing waits
for it. All work is taken from counters, so no block depends on one that has not started.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from jax_hopper.kernels.attention.hopper.pipes import KEYS, PLACE, PROBLEM, PRODUCT_GRADS, STEPS, Pipes
from jax_hopper.kernels.attention.statistics import CONTROL_WORDS
from jax_hopper.kernels.hopper import counters, fragments
from jax_hopper.kernels.hopper.aggregate import aggregate
from jax_hopper.kernels.hopper.fragments import ROWS, WARP_ROWS
from jax_hopper.kernels.hopper.schedule import Schedule
from jax_hopper.kernels.strided import divide

# The control words go on with two counters of tickets, and then two of reports for each problem.
_CLEARING, _ROUNDING, _CLEARED, _ADDED = (gl.constexpr(CONTROL_WORDS + word) for word in range(4))
STRIPS = gl.constexpr(ROWS.value // WARP_ROWS.value)
# A run of blocks with so many columns in all is worth a ticket and a report.
_RUN_COLUMNS = gl.constexpr(256)


def control_words(problems: int) -> int:
    return _CLEARED.value + 2 * problems


@gluon.constexpr_function
def columns(size: int) -> int:
    return size + -size % 32


class Queries(NamedTuple):
    """Their sums lie in blocks of 64 rows, by batch, head and position."""

    length: int
    heads: int
    blocks: int
    blocks_per_head: int
    blocks_per_problem: int
    scale: float
    size: gl.constexpr


@gluon.jit
def _block(sums: gl.tensor, queries: Queries, block: gl.tensor) -> gl.tensor:
    return sums + block.to(gl.int64) * (ROWS * columns(queries.size))


@gluon.jit
def _round(
    sums: gl.tensor, grad: gl.tensor, queries: Queries, block: gl.tensor, strip: gl.tensor, COUNT: gl.constexpr
) -> None:
    """One warp puts `COUNT` strips of 16 rows in order, scales them and rounds them."""
    sequence, position = divide(block, queries.blocks_per_head)
    batch, head = divide(sequence, queries.heads)
    row = position * ROWS + strip * WARP_ROWS
    source = _block(sums, queries, block) + strip * fragments.STRIP_STRIDE
    target = grad + ((batch.to(gl.int64) * queries.length + row) * queries.heads + head) * queries.size
    stride = gl.to_tensor(queries.heads).to(gl.int64) * queries.size
    # Pointers that advance, unlike `Dense.store`, fit in the registers of a spare warp.
    for rows_left in range(queries.length - row, gl.maximum(queries.length - row - COUNT * WARP_ROWS, 0), -WARP_ROWS):
        for column in gl.static_range(0, columns(queries.size), 32):
            tile = fragments.load_strip(source + column * ROWS, 32) * queries.scale
            tile = fragments.for_wide_stores(tile.to(grad.dtype.element_ty))
            down = gl.arange(0, WARP_ROWS, gl.SliceLayout(1, tile.type.layout))[:, None]
            across = column + gl.arange(0, 32, gl.SliceLayout(0, tile.type.layout))[None, :]
            gl.store(target + down * stride + across, tile, (down < rows_left) & (across < queries.size))
        source += fragments.STRIP_STRIDE
        target += WARP_ROWS * stride


@aggregate
class Sums:
    base: gl.tensor
    queries: gl.tuple
    schedule: Schedule
    has_chores: gl.constexpr

    @gluon.jit
    def reports(self, KIND: gl.constexpr, problem: gl.tensor) -> gl.tensor:
        return self.schedule.counter + KIND + 2 * problem.to(gl.int64)

    @gluon.jit
    def runs_per_problem(self) -> gl.tensor:
        return gl.cdiv(self.queries.blocks_per_problem, _RUN_COLUMNS // columns(self.queries.size))

    @gluon.jit
    def add_part(
        self, pipes: Pipes, item: gl.tensor, step: gl.tensor, is_last: gl.tensor, COLUMN: gl.constexpr
    ) -> None:
        COLUMNS: gl.constexpr = columns(self.queries.size)
        WIDTH: gl.constexpr = min(64, COLUMNS - COLUMN)
        # After the first part this returns at once, but it keeps the assembler from holding two parts in registers.
        pipes.grads.wait(step)
        first = self.base + pipes.grads.note(step, PLACE).to(gl.int64) * COLUMNS
        grads = pipes.grads.tile(step, PRODUCT_GRADS).permute((1, 0))
        keys = pipes.tiles.lasting_tile(item, step, KEYS).slice(COLUMN, WIDTH, 1)
        part = warpgroup_mma(grads, keys, fragments.zeros(WIDTH), use_acc=False)
        if COLUMN + WIDTH == COLUMNS:
            pipes.grads.release(step)
            pipes.tiles.release(item, is_last)
        places = COLUMN * ROWS + gl.arange(0, ROWS * WIDTH, fragments.THREAD_ORDER)
        gl.atomic_add(first + places, fragments.in_thread_order(part), sem="relaxed")


@gluon.jit
def add(sums: Sums, pipes: Pipes) -> None:
    """The work of the backward kernel's third warpgroup."""
    step, item = gl.to_tensor(0), gl.to_tensor(0)
    pipes.tiles.wait(item)
    steps = pipes.tiles.note(item, STEPS)
    while steps > 0:
        if sums.has_chores:
            problem = pipes.tiles.note(item, PROBLEM)
            counters.wait(sums.reports(_CLEARED, problem), sums.runs_per_problem())
        for done in range(steps):
            for column in gl.static_range(0, columns(sums.queries.size), 64):
                sums.add_part(pipes, item, step, done == steps - 1, column)
            step += 1
        if sums.has_chores:
            counters.report(sums.reports(_ADDED, problem))
        item += 1
        pipes.tiles.wait(item)
        steps = pipes.tiles.note(item, STEPS)


@gluon.jit
def clear_ahead(sums: Sums) -> None:
    """The work of one warp, which keeps so little ahead of the tiles that L2 may still hold its zeros."""
    COLUMNS: gl.constexpr = columns(sums.queries.size)
    RUN: gl.constexpr = _RUN_COLUMNS // COLUMNS
    schedule, blocks = sums.schedule, sums.queries.blocks_per_problem
    places = gl.arange(0, 32 * ROWS, gl.BlockedLayout([4], [32], [1], [0]))
    problem, run = divide(counters.take_ticket(schedule.counter + _CLEARING), sums.runs_per_problem())
    while problem < schedule.problems:
        schedule.await_approach(problem, gl.num_programs(0) // 8)
        first = _block(sums.base, sums.queries, problem * blocks + run * RUN)
        for part in range(gl.minimum(blocks - run * RUN, RUN) * (COLUMNS // 32)):
            gl.store(first + part * (32 * ROWS) + places, 0.0)
        counters.report(sums.reports(_CLEARED, problem))
        problem, run = divide(counters.take_ticket(schedule.counter + _CLEARING), sums.runs_per_problem())


@gluon.jit
def round_behind(sums: Sums, query_grad: gl.tensor) -> None:
    """The work of one warp, for as long as there are tiles that have not begun."""
    schedule = sums.schedule
    goes_on = gl.to_tensor(True)
    while goes_on:
        block = counters.take_ticket(schedule.counter + _ROUNDING)
        goes_on = block < sums.queries.blocks
        if goes_on:
            problem = divide(block, sums.queries.blocks_per_problem)[0]
            counters.wait(sums.reports(_ADDED, problem), STRIPS * schedule.length)
            _round(sums.base, query_grad, sums.queries, block, 0, STRIPS)
            goes_on = schedule.holds(counters.peek(schedule.counter))


@gluon.jit
def hopper_attention_backward_finish(
    sums: gl.tensor, control: gl.tensor, queries: Queries, query_grad: gl.tensor
) -> None:
    """Each of its blocks is one warp. It goes backwards, to begin with the sums that L2 still holds."""
    left = queries.blocks - gl.load(control + _ROUNDING)
    for done in range(gl.program_id(0) // STRIPS, left, gl.num_programs(0) // STRIPS):
        _round(sums, query_grad, queries, queries.blocks - 1 - done, gl.program_id(0) % STRIPS, 1)
