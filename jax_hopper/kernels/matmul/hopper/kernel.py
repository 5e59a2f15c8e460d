"""The kernel. One warp plans and loads; each other warpgroup multiplies out 64 rows of a tile.

Half of a tile's sums are finished and stored at once. The other half waits until the next tile's products are under
way, which hides its arithmetic and spreads the writing, since all blocks end their tiles at about the same time.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    tma,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from jax_hopper.kernels.hopper import cluster, fragments, ptx
from jax_hopper.kernels.hopper.aggregate import aggregate
from jax_hopper.kernels.hopper.ring import Ring, allocate_tiles
from jax_hopper.kernels.matmul import epilogue, plan
from jax_hopper.kernels.matmul.epilogue import Epilogue
from jax_hopper.kernels.matmul.hopper import matrices
from jax_hopper.kernels.matmul.hopper.matrices import BOX_ROWS, Stack
from jax_hopper.kernels.matmul.plan import Plan


@aggregate
class Operands:
    """The ring's first buffer is the right operand's, and each warpgroup has one for the left."""

    ring: Ring
    left_transposed: gl.constexpr
    right_transposed: gl.constexpr

    @gluon.jit
    def left(self, step: gl.tensor, GROUP: gl.constexpr) -> gl.shared_memory_descriptor:
        tile = self.ring.tile(step, 1 + GROUP)
        return tile.permute((1, 0)) if self.left_transposed else tile

    @gluon.jit
    def right(self, step: gl.tensor) -> gl.shared_memory_descriptor:
        tile = self.ring.tile(step)
        return tile.permute((1, 0)) if self.right_transposed else tile


@aggregate
class Place:
    """The note on a tile's first step. No steps means no more tiles."""

    steps: gl.tensor
    batch: gl.tensor
    row: gl.tensor
    column: gl.tensor
    origin: gl.tuple

    @gluon.jit
    def awaited(ring: Ring, step: gl.tensor, GROUP: gl.constexpr) -> "Place":
        ring.wait(step)
        row, origin = ring.note(step, 2) + GROUP * BOX_ROWS, (ring.note(step, 4), ring.note(step, 5))
        return Place(ring.note(step, 0), ring.note(step, 1), row, ring.note(step, 3), origin)


@aggregate
class Results:
    """Holds the descriptors of the result and of whatever is kept for the gradient."""

    descriptors: gl.tuple
    staging: gl.shared_memory_descriptor
    finish: gl.tuple
    is_gated: gl.constexpr

    @gluon.jit
    def load_terms(self, place: Place, COLUMN: gl.constexpr, COLUMNS: gl.constexpr) -> gl.tuple:
        """Each thread loads one column's, since its own 32 would not fit in registers while it waits."""
        columns = place.column + COLUMN + gl.arange(0, COLUMNS, gl.BlockedLayout([1], [32], [4], [0]))
        return epilogue.load_terms(self.finish, place.batch, place.row + fragments.rows(), columns)

    @gluon.jit
    def _spread(self, terms: gl.tuple, sums: gl.tensor) -> gl.tuple:
        spread: gl.tuple = ()
        for index in gl.static_range(len(terms)):
            value = terms[index].to(gl.float32)
            if len(value.shape) == 0:
                spread += (value,)
            elif self.finish.terms[index].axis == 0:
                spread += (fragments.along_rows(value, sums),)
            else:
                spread += (gl.convert_layout(value, gl.SliceLayout(0, sums.type.layout))[None, :],)
        return spread

    @gluon.jit
    def write(self, place: Place, HALF: gl.constexpr, sums: gl.tensor, terms: gl.tuple) -> None:
        if self.is_gated:
            argument, up_sums = fragments.halves(sums)
            tiles = (epilogue.activate(self.finish, argument) * up_sums, argument, up_sums)
        else:
            argument = epilogue.with_terms(self.finish, sums, self._spread(terms, sums))
            tiles = (epilogue.activate(self.finish, argument), argument)
        for index in gl.static_range(len(self.descriptors)):
            self._store(self.descriptors[index], place, HALF * argument.shape[1], tiles[index], HALF)

    @gluon.jit
    def _store(
        self, target: tma.tensor_descriptor, place: Place, COLUMN: gl.constexpr, tile: gl.tensor, HALF: gl.constexpr
    ) -> None:
        if tile.shape[1] > self.staging.shape[2]:
            left, right = fragments.halves(tile)
            self._store(target, place, COLUMN, left, HALF)
            self._store(target, place, COLUMN + left.shape[1], right, HALF)
        else:
            BOX: gl.constexpr = target.block_shape[-1]
            staging = self.staging.index(HALF % self.staging.shape[0]).slice(0, tile.shape[1], 1)
            rounded = tile.to(staging.dtype)
            tma.store_wait((self.staging.shape[0] - 1) * 2)
            staging.store(rounded)
            fence_async_shared()
            for box in gl.static_range(0, tile.shape[1], BOX):
                at = matrices.coordinates(target, place.origin, place.row, place.column + COLUMN + box)
                tma.async_store(target, at, staging.slice(box, BOX, 1))


@gluon.jit
def _accumulate(
    operands: Operands, GROUP: gl.constexpr, first: gl.tensor, span: gl.tuple, sums: gl.tensor
) -> gl.tensor:
    """Leaves the last step's product running, and its slot held."""
    for step in range(span[0], span[1]):
        operands.ring.wait(step)
        sums = warpgroup_mma(
            operands.left(step, GROUP), operands.right(step), sums, use_acc=step > first, is_async=True
        )
        warpgroup_mma_wait(1, deps=[sums])
        operands.ring.release(step - 1, step > first)
    return sums


@gluon.jit
def _multiply(operands: Operands, results: Results, GROUP: gl.constexpr, TILES: gl.constexpr) -> None:
    HALF: gl.constexpr = TILES.columns // 2
    if TILES.cluster > 1:
        cluster.join()
    step = gl.to_tensor(0)
    place = Place.awaited(operands.ring, step, GROUP)
    # Not `place` itself: Triton would then take `finished = place` for no change, and not carry it round the loop.
    finished = Place(step, step, step, step, (step, step))
    late, sums = fragments.zeros(HALF), fragments.zeros(TILES.columns)
    while place.steps > 0:
        stop = step + place.steps
        running = warpgroup_mma_init(sums)
        pause = step
        if TILES.lag > 0:
            # The warpgroups pause at different steps, so that one keeps the tensor cores busy.
            pause = gl.minimum(step + TILES.lag + TILES.stagger * GROUP, stop)
            terms = results.load_terms(finished, HALF, HALF)
            running = _accumulate(operands, GROUP, step, (step, pause), running)
            if step > 0:
                results.write(finished, 1, late, terms)
        terms = results.load_terms(place, 0, HALF)
        running = _accumulate(operands, GROUP, step, (pause, stop), running)
        sums = warpgroup_mma_wait(0, deps=[running])
        operands.ring.release(stop - 1)
        early, rest = fragments.halves(sums)
        results.write(place, 0, early, terms)
        if TILES.lag > 0:
            late = rest
        else:
            results.write(place, 1, rest, results.load_terms(place, HALF, HALF))
        finished, step = place, stop
        place = Place.awaited(operands.ring, step, GROUP)
    if TILES.lag > 0:
        if step > 0:
            results.write(finished, 1, late, results.load_terms(finished, HALF, HALF))
    tma.store_wait(0)


@gluon.constexpr_function
def _additions(outputs, inputs):
    return "".join(f"add.f32 {a}, {b}, {c};" for a, b, c in zip(outputs[0], *inputs))


@gluon.jit
def _add(sums, part):
    return gl.inline_asm_elementwise("add.f32 $0, $1, $2;", "=f,f,f", [sums, part], gl.float32, is_pure=False, pack=1)


@gluon.jit
def _float8_product(
    operands: Operands, GROUP: gl.constexpr, step: gl.tensor, COLUMN: gl.constexpr, COLUMNS: gl.constexpr
) -> gl.tensor:
    right = operands.ring.tile(step).slice(COLUMN, COLUMNS, 0).permute((1, 0))
    blank = gl.zeros([BOX_ROWS, COLUMNS], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLUMNS, 32]))
    running = warpgroup_mma(operands.left(step, GROUP), right, blank, use_acc=False, is_async=True)
    return gl.convert_layout(warpgroup_mma_wait(0, deps=[running]), fragments.layout(COLUMNS), assert_trivial=True)


@gluon.jit
def _multiply_float8(operands: Operands, results: Results, GROUP: gl.constexpr, TILES: gl.constexpr) -> None:
    """The tensor cores keep about 14 bits of a float8 sum, so each step's sum is added up outside them."""
    HALF: gl.constexpr = TILES.columns // 2
    if TILES.cluster > 1:
        cluster.join()
    step = gl.to_tensor(0)
    place = Place.awaited(operands.ring, step, GROUP)
    while place.steps > 0:
        early, late = fragments.zeros(HALF), fragments.zeros(HALF)
        terms = results.load_terms(place, 0, HALF), results.load_terms(place, HALF, HALF)
        for _ in range(place.steps):
            operands.ring.wait(step)
            early = _add(early, _float8_product(operands, GROUP, step, 0, HALF))
            part = _float8_product(operands, GROUP, step, HALF, HALF)
            operands.ring.release(step)
            late = _add(late, part)
            step += 1
        results.write(place, 0, early, terms[0])
        results.write(place, 1, late, terms[1])
        place = Place.awaited(operands.ring, step, GROUP)
    tma.store_wait(0)


@gluon.jit
def _compute(operands: Operands, results: Results, GROUP: gl.constexpr, TILES: gl.constexpr) -> None:
    if operands.ring.buffers[0].dtype.is_fp8():
        _multiply_float8(operands, results, GROUP, TILES)
    else:
        _multiply(operands, results, GROUP, TILES)


@gluon.jit
def _box(
    source: tma.tensor_descriptor, origin: gl.tuple, across: gl.tensor, along: gl.tensor, DEPTH_FIRST: gl.constexpr
) -> gl.tuple:
    if DEPTH_FIRST:
        return matrices.coordinates(source, origin, along, across)
    else:
        return matrices.coordinates(source, origin, across, along)


@gluon.jit
def _load(
    ring: Ring,
    sources: gl.tuple,
    stacks: gl.tuple,
    result: tma.tensor_descriptor,
    order: Plan,
    counter: gl.tuple,
    TILES: gl.constexpr,
) -> None:
    RIGHTS: gl.constexpr = len(sources) - 1
    ROWS: gl.constexpr = TILES.groups * BOX_ROWS
    BOXES: gl.constexpr = TILES.columns // BOX_ROWS
    DEPTH: gl.constexpr = sources[0].block_shape[-1]
    rank = gl.program_id(0) % TILES.cluster
    if TILES.cluster > 1:
        cluster.join()
    step, ticket = gl.to_tensor(0), gl.program_id(0) // TILES.cluster
    while ticket < order.tiles:
        tile = plan.locate(order, ticket, TILES.cluster * ROWS, TILES.columns // RIGHTS)
        if tile.row < tile.row_stop:
            row = tile.row + rank * ROWS
            left = matrices.origin(sources[0], stacks[0], tile.batch, 0, tile.stop)
            right = matrices.origin(sources[1], stacks[1], tile.batch, tile.group, tile.stop)
            target = matrices.origin(result, stacks[2], tile.batch, tile.part, tile.row_stop)
            # A tile of zeros takes one step, whose boxes lie past the end.
            steps = gl.maximum(gl.cdiv(tile.stop - tile.start, DEPTH), 1)
            ring.claim(step, (steps, tile.batch, row, tile.column) + target)
            for done in range(steps):
                along = tile.start + done * DEPTH
                ring.claim(step)
                barrier = ring.expect(step, (TILES.groups + BOXES) * sources[0].block_type.nbytes)
                for box in gl.static_range(BOXES):
                    at = _box(
                        sources[1], right, tile.column + box // RIGHTS * BOX_ROWS, along, not stacks[1].transposed
                    )
                    slot = ring.tile(step).slice(box * BOX_ROWS, BOX_ROWS, 0 if stacks[1].transposed else 1)
                    if TILES.cluster == 1:
                        tma.async_load(sources[1 + box % RIGHTS], at, barrier, slot)
                    else:
                        cluster.load_for_all(
                            "hopper_matmul", box % RIGHTS, at, barrier, slot, TILES.cluster, rank == box % TILES.cluster
                        )
                for group in gl.static_range(TILES.groups):
                    at = _box(sources[0], left, row + group * BOX_ROWS, along, stacks[0].transposed)
                    tma.async_load(sources[0], at, barrier, ring.tile(step, 1 + group))
                step += 1
        if len(counter) == 0:
            ticket += gl.num_programs(0) // TILES.cluster
        else:
            ticket = gl.num_programs(0) + ptx.take_ticket(counter[0])
    ring.claim(step, (0,))
    ring.publish(step)
    if TILES.cluster > 1:
        # The other block's warps must have no more to signal here when this one ends.
        for later in gl.static_range(1, TILES.stages):
            ring.claim(step + later)


@gluon.jit
def _present(values: gl.tuple) -> gl.tuple:
    kept = ()
    for index in gl.static_range(len(values)):
        if values[index] is not None:
            kept += (values[index],)
    return kept


@gluon.jit
def hopper_matmul(
    right: tma.tensor_descriptor,
    up: tma.tensor_descriptor,
    left: tma.tensor_descriptor,
    left_stack: Stack,
    right_stack: Stack,
    result_stack: Stack,
    order: Plan,
    counter: gl.tensor,
    finish: Epilogue,
    result: tma.tensor_descriptor,
    argument: tma.tensor_descriptor,
    up_sums: tma.tensor_descriptor,
    TILES: gl.constexpr,
) -> None:
    DEPTH: gl.constexpr = left.block_shape[-1]
    if right_stack.transposed:
        buffers = (allocate_tiles(right.dtype, TILES.stages, TILES.columns, DEPTH),)
    else:
        buffers = (allocate_tiles(right.dtype, TILES.stages, DEPTH, TILES.columns),)
    for _ in gl.static_range(TILES.groups):
        buffers += (allocate_tiles(left.dtype, TILES.stages, BOX_ROWS, DEPTH),)
    ring = Ring.over(buffers, 4 * TILES.groups, BLOCKS=TILES.cluster)
    operands = Operands(ring, left_stack.transposed, right_stack.transposed)
    results = ()
    for _ in gl.static_range(TILES.groups):
        staging = allocate_tiles(result.dtype, TILES.staging // 256, BOX_ROWS, 2 * result.block_shape[-1])
        results += (Results(_present((result, argument, up_sums)), staging, finish, up is not None),)
    sources, counters = _present((left, right, up)), _present((counter,))
    if TILES.groups == 1:
        gl.warp_specialize(
            [
                (_compute, (operands, results[0], 0, TILES)),
                (_load, (ring, sources, (left_stack, right_stack, result_stack), result, order, counters, TILES)),
            ],
            [1],
            [40],
        )
    elif TILES.cluster == 1:
        gl.warp_specialize(
            [
                (_compute, (operands, results[0], 0, TILES)),
                (_compute, (operands, results[1], 1, TILES)),
                (_load, (ring, sources, (left_stack, right_stack, result_stack), result, order, counters, TILES)),
            ],
            [4, 1],
            [240, 24] if TILES.regs else [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_compute, (operands, results[0], 0, TILES)),
                (_compute, (operands, results[1], 1, TILES)),
                (_load, (ring, sources, (left_stack, right_stack, result_stack), result, order, counters, TILES)),
                (cluster.join, ()),
                (cluster.join, ()),
            ],
            [4, 1, 1, 2],
            [240, 24, 24, 24] if TILES.regs else [232, 40, 40, 40],
        )
