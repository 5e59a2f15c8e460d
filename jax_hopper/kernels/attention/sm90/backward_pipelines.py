"""The pipelines that join the warps of the backward kernel."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jax_hopper.kernels.sm90.aggregate import aggregate
from jax_hopper.kernels.sm90.pipeline import Pipeline, allocate_tiles

# For each pipeline, its buffers and then the words of its metadata. A work tile of no steps marks the end.
KEYS, VALUES = map(gl.constexpr, range(2))
STEPS, BATCH, HEAD, FIRST_KEY, BATCH_HEAD = map(gl.constexpr, range(5))

QUERIES, OUTPUT_GRADS, OFFSETS, SHIFTS, DELTAS = map(gl.constexpr, range(5))
STATS_ROW, FIRST_QUERY, QUERY_HEAD, NEEDS_MASK = map(gl.constexpr, range(4))

# Its metadata is the `STATS_ROW` alone: that of the block's first query in `Statistics`.
DS, P = map(gl.constexpr, range(2))


@aggregate
class BackwardPipelines:
    kv: Pipeline
    qdo: Pipeline
    ds: Pipeline

    @gluon.jit
    def allocate(DTYPE: gl.constexpr, CONFIG: gl.constexpr, STATISTICS_LAYOUT: gl.constexpr) -> "BackwardPipelines":
        kv = (
            allocate_tiles(DTYPE, CONFIG.kv_stages, CONFIG.block_n, CONFIG.key_width),
            allocate_tiles(DTYPE, CONFIG.kv_stages, CONFIG.block_n, CONFIG.value_width),
        )
        qdo: gl.tuple = (
            allocate_tiles(DTYPE, CONFIG.q_stages, CONFIG.block_m, CONFIG.key_width),
            allocate_tiles(DTYPE, CONFIG.q_stages, CONFIG.block_m, CONFIG.value_width),
        )
        for _ in gl.static_range(3):
            qdo += (gl.allocate_shared_memory(gl.float32, [CONFIG.q_stages, CONFIG.block_m], STATISTICS_LAYOUT),)
        ds: gl.tuple = (allocate_tiles(DTYPE, CONFIG.ds_stages, CONFIG.block_n, CONFIG.block_m),)
        if not CONFIG.splits_keys:
            ds += (allocate_tiles(DTYPE, CONFIG.ds_stages, CONFIG.block_n, CONFIG.block_m),)
        DQ_WARPS: gl.constexpr = 4 * CONFIG.computes_dq
        DS_WARPS: gl.constexpr = 4 if CONFIG.splits_keys else 8 + DQ_WARPS
        return BackwardPipelines(Pipeline.over(kv, 8 + DQ_WARPS), Pipeline.over(qdo, 8), Pipeline.over(ds, DS_WARPS, 8))
