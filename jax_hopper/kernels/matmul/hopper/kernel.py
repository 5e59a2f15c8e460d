"""The kernel. It is persistent: one warp plans the tiles and loads their operands, and the others compute."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from jax_hopper.kernels.hopper import cluster, counters
from jax_hopper.kernels.hopper.aggregate import aggregate
from jax_hopper.kernels.hopper.ring import allocate_tiles
from jax_hopper.kernels.matmul import plan
from jax_hopper.kernels.matmul.epilogue import Epilogue
from jax_hopper.kernels.matmul.hopper import matrices
from jax_hopper.kernels.matmul.hopper.compute import compute
from jax_hopper.kernels.matmul.hopper.matrices import BOX_ROWS, STAGED_BOXES
from jax_hopper.kernels.matmul.hopper.pipe import Pipe, Place
from jax_hopper.kernels.matmul.hopper.results import Results
from jax_hopper.kernels.matmul.plan import Plan


@aggregate
class Loader:
    pipe: Pipe
    left: tma.tensor_descriptor
    rights: gl.tuple  # A gated product has two, whose boxes alternate in a tile.
    result: tma.tensor_descriptor
    stacks: gl.tuple  # Of those three.
    order: gl.tuple
    counters: gl.tuple  # One that hands out the tiles, or none if each block takes every so many.

    @gluon.jit
    def load_tile(self, step: gl.tensor, tile: plan.Tile, TILES: gl.constexpr) -> gl.tensor:
        """Returns the step after the tile's last."""
        DEPTH: gl.constexpr = self.left.block_shape[-1]
        row = tile.row + cluster.rank(TILES.cluster) * TILES.groups * BOX_ROWS
        left = matrices.origin(self.left, self.stacks[0], tile.batch, 0, tile.stop)
        right = matrices.origin(self.rights[0], self.stacks[1], tile.batch, tile.group, tile.stop)
        result = matrices.origin(self.result, self.stacks[2], tile.batch, tile.part, tile.row_stop)
        # A tile of zeros takes one step, whose boxes lie past the end.
        steps = gl.maximum(gl.cdiv(tile.stop - tile.start, DEPTH), 1)
        self.pipe.announce(step, Place(steps, tile.batch, row, tile.column, result))
        for done in range(steps):
            self._load_step(step + done, (left, right), (row, tile.column, tile.start + done * DEPTH), TILES)
        return step + steps

    @gluon.jit
    def _load_step(self, step: gl.tensor, origins: gl.tuple, corner: gl.tuple, TILES: gl.constexpr) -> None:
        BOXES: gl.constexpr = TILES.columns // BOX_ROWS
        RIGHTS: gl.constexpr = len(self.rights)
        ring, (row, column, along) = self.pipe.ring, corner
        ring.claim(step)
        barrier = ring.expect(step, (TILES.groups + BOXES) * self.left.block_type.nbytes)
        for box in gl.static_range(BOXES):
            across = column + box // RIGHTS * BOX_ROWS
            at = _corner(self.rights[0], origins[1], along, across, self.pipe.right_transposed)
            slot = ring.tile(step).slice(box * BOX_ROWS, BOX_ROWS, 0 if self.pipe.right_transposed else 1)
            if TILES.cluster == 1:
                tma.async_load(self.rights[box % RIGHTS], at, barrier, slot)
            else:
                is_own = cluster.rank(TILES.cluster) == box % TILES.cluster
                cluster.load_for_all("hopper_matmul", box % RIGHTS, at, barrier, slot, TILES.cluster, is_own)
        for group in gl.static_range(TILES.groups):
            at = _corner(self.left, origins[0], row + group * BOX_ROWS, along, self.pipe.left_transposed)
            tma.async_load(self.left, at, barrier, ring.tile(step, 1 + group))


@gluon.jit
def _corner(
    source: tma.tensor_descriptor, origin: gl.tuple, row: gl.tensor, column: gl.tensor, TRANSPOSED: gl.constexpr
) -> gl.tuple:
    return matrices.coordinates(source, origin, column if TRANSPOSED else row, row if TRANSPOSED else column)


@gluon.jit
def _load(loader: Loader, TILES: gl.constexpr) -> None:
    ROWS: gl.constexpr = TILES.cluster * TILES.groups * BOX_ROWS
    if TILES.cluster > 1:
        cluster.join()
    step, ticket = gl.to_tensor(0), gl.program_id(0) // TILES.cluster
    while ticket < loader.order.tiles:
        tile = plan.locate(loader.order, ticket, ROWS, TILES.columns // len(loader.rights))
        if tile.row < tile.row_stop:
            step = loader.load_tile(step, tile, TILES)
        if len(loader.counters) == 0:
            ticket += gl.num_programs(0) // TILES.cluster
        else:
            ticket = gl.num_programs(0) + counters.take_ticket(loader.counters[0])
    loader.pipe.ring.claim(step, (0,))
    loader.pipe.ring.publish(step)
    if TILES.cluster > 1:
        # This block must not end while the other one's warps have yet to signal it.
        for later in gl.static_range(1, TILES.stages):
            loader.pipe.ring.claim(step + later)


@gluon.jit
def _present(values: gl.tuple) -> gl.tuple:
    kept: gl.tuple = ()
    for index in gl.static_range(len(values)):
        if values[index] is not None:
            kept += (values[index],)
    return kept


@gluon.jit
def hopper_matmul(
    # These two come first for `cluster.load_for_all`.
    right: tma.tensor_descriptor,
    up: tma.tensor_descriptor,
    left: tma.tensor_descriptor,
    stacks: gl.tuple,
    order: Plan,
    counter: gl.tensor,
    finish: Epilogue,
    result: tma.tensor_descriptor,
    argument: tma.tensor_descriptor,
    up_sums: tma.tensor_descriptor,
    TRANSPOSED: gl.constexpr,
    TILES: gl.constexpr,
) -> None:
    pipe = Pipe.allocate((left.dtype, right.dtype), TRANSPOSED, left.block_shape[-1], TILES)
    loader = Loader(pipe, left, _present((right, up)), result, stacks, order, _present((counter,)))
    written = _present((result, argument, up_sums))
    results: gl.tuple = ()
    for _ in gl.static_range(TILES.groups):
        staging = allocate_tiles(result.dtype, 1, BOX_ROWS, STAGED_BOXES * result.block_shape[-1]).index(0)
        results += (Results(written, staging, finish, TILES.columns // 2, up is not None),)
    if TILES.groups == 1:
        gl.warp_specialize([(compute, (pipe, results[0], 0, TILES)), (_load, (loader, TILES))], [1], [40])
    elif TILES.cluster == 1:
        gl.warp_specialize(
            [
                (compute, (pipe, results[0], 0, TILES)),
                (compute, (pipe, results[1], 1, TILES)),
                (_load, (loader, TILES)),
            ],
            [4, 1],
            [232, 40],
        )
    else:
        # Triton would pad the loader's warpgroup with three warps that never join the cluster.
        gl.warp_specialize(
            [
                (compute, (pipe, results[0], 0, TILES)),
                (compute, (pipe, results[1], 1, TILES)),
                (_load, (loader, TILES)),
                (cluster.join, ()),
                (cluster.join, ()),
            ],
            [4, 1, 1, 2],
            [232, 40, 40, 40],
        )
