"""The latent kernel. A CTA attends for 64 rows, each a query of one head, over one split of the keys.

The output is too wide for one warpgroup's registers. So one consumer holds the queries and makes the weights P, and two
more each hold half of the output's columns.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from jax_hopper.kernels.attention import score
from jax_hopper.kernels.attention.score import ScoreFunction
from jax_hopper.kernels.attention.sm90 import zero_fill
from jax_hopper.kernels.attention.sm90.latent import pipelines as at
from jax_hopper.kernels.attention.sm90.latent.pipelines import BOX, LatentPipelines, producer
from jax_hopper.kernels.attention.sm90.operands import Dense, TmaOperand
from jax_hopper.kernels.attention.sm90.softmax import Softmax
from jax_hopper.kernels.attention.split_kv import ranges
from jax_hopper.kernels.attention.split_kv.ranges import Bounds, Plan
from jax_hopper.kernels.common.strided import divide
from jax_hopper.kernels.sm90 import fragments, ptx
from jax_hopper.kernels.sm90.aggregate import aggregate
from jax_hopper.kernels.sm90.fragments import ROWS
from jax_hopper.kernels.sm90.tiles import allocate_tiles


@aggregate
class ScoreConsumer:
    pipelines: LatentPipelines
    spare_boxes: gl.shared_memory_descriptor  # For the columns of the queries that registers do not hold.
    bounds: gl.tuple
    score_fn: gl.tuple
    heads: gl.tensor
    statistics: gl.tensor

    @gluon.jit
    def _take_queries(self, item: gl.tensor) -> gl.tuple:
        CONFIG: gl.constexpr = self.pipelines.config
        held: gl.tuple = ()
        for box in gl.static_range(gl.constexpr(CONFIG.boxes)):
            source = self.pipelines.box(item, box)
            if box < CONFIG.held:
                held += (source.load(fragments.lhs_layout(BOX)),)
            else:
                spare = self.spare_boxes.index(box - CONFIG.held)
                spare.store(source.load(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])))
        fence_async_shared()
        gl.barrier()
        return held

    @gluon.jit
    def _products(self, item: gl.tensor, held: gl.tuple) -> gl.tensor:
        """It also hands on the item before."""
        pipelines = self.pipelines
        # If these keys have come, their product goes first, so that the other runs beside the exponentials.
        goes_first = pipelines.parts.is_full(pipelines.part(item, 0))
        pipelines.weights.producer_commit_if(item - 1, not goes_first)
        products = fragments.zeros(BOX)
        for box in gl.static_range(gl.constexpr(self.pipelines.config.boxes)):
            keys = pipelines.box(item, box).permute((1, 0))
            # Hoisted out of the loop, the descriptors would spill.
            queries = held[box] if box < len(held) else self.spare_boxes.index(box - len(held) + ptx.opaque_zero(item))
            products = warpgroup_mma(queries, keys, products, use_acc=box > 0, is_async=True)
        pipelines.weights.producer_commit_if(item - 1, goes_first)
        pipelines.last_box.consumer_wait(item)
        return warpgroup_mma_wait(0, deps=[products])

    @gluon.jit
    def _key_ranges(self, item: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
        """Of each row. There are no registers to keep them in."""
        last_box = self.pipelines.last_box
        positions = divide(last_box.metadata(item, at.ROW) + fragments.rows(), self.heads)[0]
        positions = gl.minimum(positions, self.bounds.queries - 1)
        return ranges.key_range(self.bounds, last_box.metadata(item, at.SEQUENCE), positions)

    @gluon.jit
    def _step(self, item: gl.tensor, held: gl.tuple, seen: gl.tuple, scale: gl.tensor, softmax: Softmax) -> Softmax:
        """`seen` is the range of keys that every row sees."""
        pipelines, last_box = self.pipelines, self.pipelines.last_box
        scores = score.apply(self.score_fn, scale, self._products(item, held), 0.0)[0]
        first = last_box.metadata(item, at.FIRST_KEY)
        if (first < seen[0]) | (first + BOX > seen[1]):
            starts, stops = self._key_ranges(item)
            scores = fragments.keep(scores, fragments.columns_between(starts - first, stops - first))
        maxes = fragments.thread_max(scores)
        softmax, weights, _, rescale = softmax.update(scores, maxes, None, False, self.score_fn.is_batch_invariant)
        words = fragments.pack(weights, last_box.buffers[0].dtype)
        # Every warp's product has read the box that is overwritten.
        gl.barrier()
        fragments.store_words(last_box.tile(item), 0, words, item)
        fragments.store_per_row(pipelines.weights.tile(item), rescale)
        start, stop = last_box.metadata(item, at.LIVE_START), last_box.metadata(item, at.LIVE_STOP)
        if ((start > 0) | (stop < BOX)) & (ptx.warp_in_group() < self.pipelines.config.parts):
            zero_fill.outside(pipelines.parts.tile(pipelines.part(item, ptx.warp_in_group())), start, stop)
        fence_async_shared()
        return softmax

    @gluon.jit
    def attend(self, item: gl.tensor, steps: gl.tensor) -> None:
        last_box, (starts, stops) = self.pipelines.last_box, self._key_ranges(item)
        seen = gl.max(starts), gl.min(stops)
        scale = score.scale_of(self.score_fn, last_box.metadata(item, at.SEQUENCE))
        held, softmax = self._take_queries(item), Softmax.start(self.score_fn.unit_log2, float("-inf"))
        for step in range(item + 1, item + 1 + steps):
            softmax = self._step(step, held, seen, scale, softmax)
        rows, count = last_box.metadata(item + steps, at.ROW) + fragments.rows(), self.bounds.queries * self.heads
        places = self.statistics + 2 * (last_box.metadata(item + steps, at.SLOT).to(gl.int64) * count + rows)
        gl.store(places, softmax.row_max, rows < count)
        gl.store(places + 1, gl.sum(softmax.row_sum, 1), rows < count)
        self.pipelines.weights.producer_commit(item + steps)


@aggregate
class ValueConsumer:
    """It takes every other part, so that they are released in order."""

    pipelines: LatentPipelines
    sums: Dense
    index: gl.constexpr

    @gluon.jit
    def _step(self, item: gl.tensor, acc: gl.tuple) -> gl.tuple:
        pipelines = self.pipelines
        pipelines.weights.consumer_wait(item)
        rescale = pipelines.weights.tile(item).load(fragments.PER_ROW)
        if ptx.any_in_warp(rescale != 1):
            acc = [part * fragments.along_rows(rescale, part) for part in acc]
        started: gl.tuple = ()
        for own in gl.static_range(len(acc)):
            values = pipelines.parts.tile(pipelines.part(item, 2 * own + self.index))
            started += (warpgroup_mma(pipelines.last_box.tile(item), values, acc[own], is_async=True),)
        done: gl.tuple = ()
        for own in gl.static_range(len(acc)):
            done += (warpgroup_mma_wait(len(acc) - 1 - own, deps=[started[own]]),)
            pipelines.parts.consumer_release(pipelines.part(item, 2 * own + self.index))
        pipelines.last_box.consumer_release(item)
        return done

    @gluon.jit
    def attend(self, item: gl.tensor, steps: gl.tensor) -> None:
        CONFIG: gl.constexpr = self.pipelines.config
        pipelines = self.pipelines
        slot, row = pipelines.last_box.metadata(item, at.SLOT), pipelines.last_box.metadata(item, at.ROW)
        pipelines.weights.consumer_wait(item)
        acc: gl.tuple = ()
        for own in gl.static_range(CONFIG.parts // 2):
            pipelines.parts.consumer_release(pipelines.part(item, 2 * own + self.index))
            acc += (fragments.zeros(CONFIG.part_width),)
        # Always true, but the release then waits for the loads.
        pipelines.last_box.consumer_release(item, (slot | row) >= 0)
        for step in range(item + 1, item + 1 + steps):
            acc = self._step(step, acc)
        for own in gl.static_range(len(acc)):
            self.sums.store(slot, row, 0, (2 * own + self.index) * CONFIG.part_width, acc[own])


@gluon.jit
def _consume(consumer: "ScoreConsumer | ValueConsumer") -> None:
    last_box, item = consumer.pipelines.last_box, gl.to_tensor(0)
    last_box.consumer_wait(item)
    steps = last_box.metadata(item, at.STEPS)
    while steps >= 0:
        consumer.attend(item, steps)
        item += 1 + steps
        last_box.consumer_wait(item)
        steps = last_box.metadata(item, at.STEPS)


@gluon.jit
def hopper_attention_latent(
    query: TmaOperand,
    key: TmaOperand,
    pool: gl.tensor,
    bounds: Bounds,
    score_fn: ScoreFunction,
    heads: gl.tensor,
    plan: Plan,
    partial_sums: gl.tensor,
    partial_statistics: gl.tensor,
    slot_ranges: gl.tensor,
    CONFIG: gl.constexpr,
) -> None:
    """The query's rows are its positions and heads together. `pool` is the key's array, if it is prefetched."""
    pipelines = LatentPipelines.allocate(key.descriptor.dtype, CONFIG)
    located: gl.tuple = ()
    if plan.balanced is not None:
        located = ranges.locate(bounds, plan, gl.arange(0, plan.balanced, gl.BlockedLayout([1], [32], [4], [0])), BOX)
    spare_boxes = allocate_tiles(key.descriptor.dtype, max(CONFIG.boxes - CONFIG.held, 1), ROWS, BOX)
    sums = Dense(partial_sums, bounds.queries * heads, gl.to_tensor(1), CONFIG.value_size)
    gl.warp_specialize(
        [
            (_consume, (ScoreConsumer(pipelines, spare_boxes, bounds, score_fn, heads, partial_statistics),)),
            (_consume, (ValueConsumer(pipelines, sums, 0),)),
            (_consume, (ValueConsumer(pipelines, sums, 1),)),
            (producer, (pipelines, query, key, pool, bounds, plan, located, slot_ranges)),
        ],
        [4, 4, 1],
        [160, 160, 24],
    )
