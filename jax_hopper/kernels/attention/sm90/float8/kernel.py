"""The kernel. It has the producer of the 16-bit one, and three more warps that transpose the values."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from jax_hopper.kernels.attention.block_mask import BlockMask
from jax_hopper.kernels.attention.score import ScoreFunction
from jax_hopper.kernels.attention.sm90.float8.consumer import Consumer, consumer
from jax_hopper.kernels.attention.sm90.float8.values import WARPS, Transposed, transposer
from jax_hopper.kernels.attention.sm90.forward_epilogue import Epilogue
from jax_hopper.kernels.attention.sm90.forward_producer import ForwardPipelines, producer
from jax_hopper.kernels.attention.sm90.operands import TmaOperand, pipeline_of
from jax_hopper.kernels.attention.sm90.vectors import Staged, Vectors
from jax_hopper.kernels.sm90 import fragments
from jax_hopper.kernels.sm90.ping_pong import PingPong
from jax_hopper.kernels.sm90.tile_scheduler import TileScheduler
from jax_hopper.kernels.sm90.tiles import allocate_tiles


@gluon.jit
def hopper_attention_float8(
    query: TmaOperand,
    key: TmaOperand,
    value: TmaOperand,
    by_query: Vectors,
    by_key: Vectors,
    mask: BlockMask,
    score_fn: ScoreFunction,
    splits: gl.tensor,
    schedule: gl.tuple,
    log_sums: gl.tensor,
    shifts: gl.tensor,
    max_logits: gl.tensor,
    output: tma.tensor_descriptor,
    CONFIG: gl.constexpr,
) -> None:
    CONSUMERS: gl.constexpr = CONFIG.consumers
    queries = pipeline_of((query,), CONSUMERS * CONFIG.q_stages, CONFIG.key_width, 4)
    keys = pipeline_of((key,), CONFIG.kv_stages, CONFIG.key_width, 4 * CONSUMERS + WARPS)
    narrow = pipeline_of((value,), CONFIG.narrow_stages, CONFIG.value_width, WARPS)
    values = Transposed.allocate(CONFIG.transposed_stages, CONFIG.value_width, 4 * CONSUMERS)
    staged = Staged.allocate(by_query, CONSUMERS * CONFIG.q_stages), Staged.allocate(by_key, CONFIG.by_key_stages)
    pipelines = ForwardPipelines(queries, keys, narrow, *staged, CONFIG, query.size, splits is not None)
    staging = allocate_tiles(output.dtype, CONSUMERS, fragments.ROWS, output.block_shape[-1])
    epilogue = Epilogue((output,), staging, log_sums, shifts, () if max_logits is None else (max_logits,))
    scheduler = TileScheduler(*schedule) if query.pages is None else TileScheduler.for_heads_in_use(*schedule)
    first = (Consumer(pipelines, values, mask, score_fn, PingPong(0, CONSUMERS, True)), epilogue)
    second = (Consumer(pipelines, values, mask, score_fn, PingPong(1, CONSUMERS, True)), epilogue)
    gl.warp_specialize(
        [
            (consumer, first),
            (consumer, second),
            (transposer, (keys, narrow, values)),
            (transposer, (keys, narrow, values)),
            (producer, (pipelines, query, key, value, by_query, by_key, mask, score_fn, splits, scheduler)),
        ],
        [4, WARPS - 1, 1, 1],
        [232, 40, 40, 40],
    )
