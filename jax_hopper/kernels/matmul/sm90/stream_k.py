"""Stream-K for the last two waves: their steps are shared out evenly, which cuts some tiles into a head and a tail.

A CTA multiplies its head first and leaves the sums in global memory. The next CTA resumes from them, as the last thing
that it does. If they do not come, it multiplies the head itself. Either way a tile's terms are added in the same order
as if it had not been cut, and no CTA needs another to be resident.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jax_hopper.kernels.common.strided import divide
from jax_hopper.kernels.matmul.sm90 import partial_sums
from jax_hopper.kernels.sm90 import atomics, cluster, fragments, ptx
from jax_hopper.kernels.sm90.aggregate import aggregate

# A poll takes about as long as a step. A CTA makes twice as many as the head has steps, and so many for its stores.
_EXTRA_POLLS = gl.constexpr(32)


class Shares(NamedTuple):
    whole_tiles: int  # Those of the earlier waves.
    spare_tiles: int  # Those of the last wave, of which each cluster takes an equal part besides one tile.
    steps: int  # Of a tile.


def make_shares(tiles: int, clusters: int, steps: int) -> Shares:
    return Shares((tiles // clusters - 1) * clusters, tiles % clusters, steps)


def workspace(clusters: int, block_m: int, block_n: int) -> dict[str, Any]:
    """Neither array needs to be initialised."""
    return {
        "heads": jax.ShapeDtypeStruct((clusters, block_m * block_n), jnp.float32),
        "semaphores": jax.ShapeDtypeStruct((clusters, atomics.SEMAPHORE_WORDS.value), jnp.int32),
    }


@gluon.jit
def _cut(shares: Shares, index: gl.tensor, clusters: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The tile and the step at which the share of the cluster with that index begins."""
    tiles, fraction = divide(index * shares.spare_tiles, clusters)
    return shares.whole_tiles + index + tiles, divide(fraction * shares.steps, clusters)[0]


@aggregate
class Handover:
    """Each cluster has a head's sums and a semaphore, which it reads and the cluster before it writes."""

    heads: gl.tensor
    semaphores: gl.tensor
    channels: gl.tuple  # In a pair of CTAs one, since both must resume or neither.
    ctas: gl.constexpr
    consumers: gl.constexpr
    block_n: gl.constexpr
    producer_warps: gl.constexpr

    @gluon.jit
    def allocate(heads: gl.tensor, semaphores: gl.tensor, CONFIG: gl.constexpr) -> "Handover":
        channels = () if CONFIG.cluster == 1 else (cluster.Channel.allocate(),)
        return Handover(heads, semaphores, channels, CONFIG.cluster, CONFIG.consumers, CONFIG.block_n, 1)

    @gluon.jit
    def _semaphore(self, AHEAD: gl.constexpr) -> gl.tensor:
        return self.semaphores + (gl.program_id(0) // self.ctas + AHEAD) * atomics.SEMAPHORE_WORDS

    @gluon.jit
    def _sums(self, AHEAD: gl.constexpr, CONSUMER: gl.constexpr, COLUMN: gl.constexpr) -> gl.tensor:
        warpgroup = (gl.program_id(0) + AHEAD * self.ctas) * self.consumers + CONSUMER
        return self.heads + (warpgroup * self.block_n + COLUMN) * fragments.ROWS

    @gluon.jit
    def reset(self) -> None:
        """As the producer starts, which saves a launch. If that drops a signal, the head is only multiplied twice."""
        if cluster.rank(self.ctas) == 0:
            atomics.reset(self._semaphore(0))

    @gluon.jit
    def can_resume(self, head_steps: gl.tensor) -> gl.tensor:
        """For the producer, once. It waits for about as long as it would take to do without."""
        has_come = gl.to_tensor(0)
        if cluster.rank(self.ctas) == 0:
            WARPS: gl.constexpr = 4 * self.consumers * self.ctas
            has_come = atomics.try_wait(self._semaphore(0), WARPS, 2 * head_steps + _EXTRA_POLLS)
        if self.producer_warps > 1:
            has_come = ptx.all_in_group(has_come)
        if self.ctas > 1:
            has_come = self.channels[0].from_first(gl.to_tensor(0), has_come)
        return has_come

    @gluon.jit
    def load(self, CONSUMER: gl.constexpr, COLUMN: gl.constexpr, COLUMNS: gl.constexpr) -> gl.tensor:
        return partial_sums.load_global(self._sums(0, CONSUMER, COLUMN), fragments.zeros(COLUMNS))

    @gluon.jit
    def send(self, CONSUMER: gl.constexpr, parts: gl.tuple) -> None:
        for index in gl.static_range(len(parts)):
            partial_sums.store_global(self._sums(1, CONSUMER, index * parts[0].shape[1]), parts[index])
        atomics.signal(self._semaphore(1))


@gluon.jit
def load_share(producer: "Any", handover: Handover, step: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
    """Last tile first. A head is then ready before it is wanted, and all CTAs stay near each other along K."""
    index, clusters = gl.program_id(0) // handover.ctas, gl.num_programs(0) // handover.ctas
    first_tile, cut = _cut(producer.shares[0], index, clusters)
    tile_index, stop = _cut(producer.shares[0], index + 1, clusters)
    while tile_index >= first_tile:
        if stop > 0:
            tile, start = producer.locate(tile_index, CONFIG), gl.to_tensor(0)
            if tile_index == first_tile and cut > 0:
                start = cut * handover.can_resume(cut)
            step = producer.load_part(step, tile, (start, stop), CONFIG)
        tile_index, stop = tile_index - 1, producer.shares[0].steps
    return step
