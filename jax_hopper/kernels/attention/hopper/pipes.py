"""The rings that join the warps of the backward kernel."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jax_hopper.kernels.hopper.aggregate import aggregate
from jax_hopper.kernels.hopper.ring import Ring, allocate_tiles

# For each ring, its buffers and then the words of its notes. A tile of no steps marks the end.
KEYS, VALUES = map(gl.constexpr, range(2))
STEPS, BATCH, HEAD, FIRST_KEY, PROBLEM = map(gl.constexpr, range(5))

QUERIES, OUTPUT_GRADS, OFFSETS, SHIFTS, DELTAS = map(gl.constexpr, range(5))
PLACE, FIRST_QUERY, QUERY_HEAD, NEEDS_CARE = map(gl.constexpr, range(4))

# Its note is the `PLACE` alone: that of the block's first query in `Statistics`.
PRODUCT_GRADS, WEIGHTS = map(gl.constexpr, range(2))


@aggregate
class Pipes:
    tiles: Ring
    steps: Ring
    grads: Ring

    @gluon.jit
    def allocate(DTYPE: gl.constexpr, TILES: gl.constexpr, STATISTICS_LAYOUT: gl.constexpr) -> "Pipes":
        tiles = (
            allocate_tiles(DTYPE, TILES.key_stages, TILES.keys, TILES.key_width),
            allocate_tiles(DTYPE, TILES.key_stages, TILES.keys, TILES.value_width),
        )
        steps: gl.tuple = (
            allocate_tiles(DTYPE, TILES.query_stages, TILES.queries, TILES.key_width),
            allocate_tiles(DTYPE, TILES.query_stages, TILES.queries, TILES.value_width),
        )
        for _ in gl.static_range(3):
            steps += (gl.allocate_shared_memory(gl.float32, [TILES.query_stages, TILES.queries], STATISTICS_LAYOUT),)
        grads: gl.tuple = (allocate_tiles(DTYPE, TILES.grad_stages, TILES.keys, TILES.queries),)
        if not TILES.splits_keys:
            grads += (allocate_tiles(DTYPE, TILES.grad_stages, TILES.keys, TILES.queries),)
        QUERY_WARPS: gl.constexpr = 4 * TILES.makes_query
        GRAD_READERS: gl.constexpr = 4 if TILES.splits_keys else 8 + QUERY_WARPS
        return Pipes(Ring.over(tiles, 8 + QUERY_WARPS), Ring.over(steps, 8), Ring.over(grads, GRAD_READERS, 8))
