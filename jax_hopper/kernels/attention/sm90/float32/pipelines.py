"""What the three kernels share: their pipelines, their producer and their products.

A kernel owns its rows of one or two operands, and visits blocks of two others. The first of each give the scores.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from jax_hopper.kernels.attention import block_mask
from jax_hopper.kernels.attention.block_mask import BlockMask
from jax_hopper.kernels.attention.sm90.operands import TmaOperand, fill_stage, pipeline_of
from jax_hopper.kernels.attention.sm90.scores import in_pieces, start_product
from jax_hopper.kernels.common.strided import divide
from jax_hopper.kernels.sm90 import fragments
from jax_hopper.kernels.sm90.aggregate import aggregate

CONSUMERS = gl.constexpr(2)
TILE_ROWS = gl.constexpr(CONSUMERS.value * fragments.ROWS.value)


class Operands(NamedTuple):
    """Each is its high and its low term."""

    own: tuple[tuple[TmaOperand, TmaOperand], ...]
    visited: tuple[tuple[TmaOperand, TmaOperand], ...]
    heads: int  # Of the results.
    group: int  # Query heads that each of those sums over.
    turns: int  # So many neighbours among those heads take turns at the same blocks.


@aggregate
class Pipelines:
    own: gl.tuple  # A stage for each consumer. Metadata: the steps, the batch, the head and the first row.
    visited: gl.tuple  # Metadata: the query head, the first column, and whether the block is partial.
    sizes: gl.tuple

    @gluon.jit
    def tile(self, CONSUMER: gl.constexpr) -> gl.tuple:
        """Waits for a consumer's own rows, and gives their metadata."""
        index = gl.to_tensor(CONSUMER)
        for side in gl.static_range(len(self.own)):
            self.own[side].consumer_wait(index)
        return [self.own[0].metadata(index, word) for word in (0, 1, 2, 3)]

    @gluon.jit
    def block(self, step: gl.tensor) -> gl.tuple:
        """Waits for a step's first operand, and gives its metadata."""
        self.visited[0].consumer_wait(step)
        return [self.visited[0].metadata(step, word) for word in (0, 1, 2)]

    @gluon.jit
    def start_product(
        self, SIDE: gl.constexpr, CONSUMER: gl.constexpr, step: gl.tensor, MIRRORS: gl.constexpr = False
    ) -> gl.tensor:
        """The own rows times the visited ones. It has the very bits of `pointers.product`."""
        SIZE: gl.constexpr = self.sizes[SIDE]
        sums = None
        for term in gl.static_range(3):
            # Each makes its descriptors anew. Those that two shared would spill.
            lhs = self.own[SIDE].resident_tile(gl.to_tensor(CONSUMER), step + term, 1 * (term == 0 + MIRRORS))
            rhs = self.visited[SIDE].resident_tile(step, step + term, 1 * (term == 1 - MIRRORS))
            sums = start_product(in_pieces(lhs, SIZE), rhs, SIZE, sums)
        return sums

    @gluon.jit
    def in_terms(self, SIDE: gl.constexpr, step: gl.tensor, x: gl.tensor) -> gl.tuple:
        """As left operands for a visited one."""
        high = fragments.pack(x, gl.bfloat16)
        low = fragments.pack(x - fragments.widen(high, gl.bfloat16), gl.bfloat16)
        return [fragments.as_lhs(words, self.visited[SIDE].tile(step)) for words in (high, low)]

    @gluon.jit
    def start_sum(
        self, SIDE: gl.constexpr, step: gl.tensor, terms: gl.tuple, acc: gl.tensor, ADDS: gl.constexpr = True
    ) -> gl.tensor:
        """`terms @ visited`, plus `acc` if it `ADDS`."""
        high, low = [self.visited[SIDE].tile(step, x) for x in (0, 1)]
        acc = warpgroup_mma(terms[1], high, acc, use_acc=ADDS, is_async=True)
        acc = warpgroup_mma(terms[0], low, acc, is_async=True)
        return warpgroup_mma(terms[0], high, acc, is_async=True)


@gluon.jit
def _producer(pipelines: Pipelines, operands: Operands, mask: BlockMask) -> None:
    COLUMNS: gl.constexpr = operands.visited[0][0].rows
    tiles = gl.cdiv(mask.rows, TILE_ROWS)
    batch_head, tile = divide(gl.program_id(0), tiles)
    batch, head = divide(batch_head, operands.heads)
    if not mask.transposed:
        # LPT order under a causal mask.
        tile = tiles - 1 - tile
    own_head, split = divide(head, operands.turns)
    first_head, steps = own_head * operands.group, 0
    for query_head in range(first_head, first_head + operands.group):
        blocks = block_mask.block_range(mask, batch, query_head, tile, TILE_ROWS, COLUMNS)[1]
        steps += divide(blocks + operands.turns - 1 - split, operands.turns)[0]
    for consumer in gl.static_range(CONSUMERS):
        index, row = gl.to_tensor(consumer), tile * TILE_ROWS + consumer * fragments.ROWS
        pipelines.own[0].producer_acquire(index, (steps, batch, head, row))
        for side in gl.static_range(len(pipelines.own)):
            fill_stage(pipelines.own[side], index, operands.own[side], (batch, own_head, row))
    step = gl.to_tensor(0)
    for query_head in range(first_head, first_head + operands.group):
        cursor, blocks = block_mask.block_range(mask, batch, query_head, tile, TILE_ROWS, COLUMNS)
        for block in range(split, blocks, operands.turns):
            column, is_partial = block_mask.block_at(mask, cursor, block, tile, TILE_ROWS, COLUMNS)
            for side in gl.static_range(2):
                pipelines.visited[side].producer_acquire(step, (query_head, column, is_partial) if side == 0 else ())
                fill_stage(pipelines.visited[side], step, operands.visited[side], (batch, query_head, column))
            step += 1


@gluon.jit
def _consume(CONSUMER: gl.constexpr, arguments: gl.tuple) -> None:
    """`warp_specialize` takes no function that is itself an argument."""
    CONSUMER(*arguments)


@gluon.jit
def run(CONSUMER: gl.constexpr, operands: Operands, params: gl.tuple, outputs: gl.tuple, CONFIG: gl.constexpr) -> None:
    own: gl.tuple = ()
    visited: gl.tuple = ()
    for side in gl.static_range(2):
        if side < len(operands.own):
            own += (pipeline_of(operands.own[side], CONSUMERS, CONFIG.widths[side], 4),)
        visited += (pipeline_of(operands.visited[side], CONFIG.stages, CONFIG.widths[side], 4 * CONSUMERS),)
    pipelines = Pipelines(own, visited, [terms[0].size for terms in operands.visited])
    gl.warp_specialize(
        [
            (_consume, (CONSUMER, (pipelines, params, outputs, operands.heads, CONFIG, 0))),
            (_consume, (CONSUMER, (pipelines, params, outputs, operands.heads, CONFIG, 1))),
            (_producer, (pipelines, operands, params.mask)),
        ],
        [4, 1],
        [232, 40],
    )
