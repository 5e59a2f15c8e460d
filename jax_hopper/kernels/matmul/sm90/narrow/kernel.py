"""The kernel. It is persistent, and each CTA takes every so many tiles."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from jax_hopper.kernels.matmul.epilogue import Epilogue
from jax_hopper.kernels.matmul.sm90.narrow.consumer import consume
from jax_hopper.kernels.matmul.sm90.narrow.producer import Producer, produce
from jax_hopper.kernels.matmul.sm90.narrow.stages import PRODUCER_WARPS, Stages
from jax_hopper.kernels.matmul.sm90.narrow.stores import Stores
from jax_hopper.kernels.matmul.sm90.narrow.widening import Format
from jax_hopper.kernels.matmul.sm90.stream_k import Handover, Shares
from jax_hopper.kernels.matmul.tile_scheduler import Schedule
from jax_hopper.kernels.sm90 import ptx


@gluon.jit
def hopper_narrow_matmul(
    # These two come first, for assembly that names them. `rhs` describes the weights as bytes.
    rhs: tma.tensor_descriptor,
    lhs: tma.tensor_descriptor,
    stacks: gl.tuple,
    blocks: gl.tuple,
    format: Format,
    schedule: Schedule,
    shares: Shares,
    epilogue_params: Epilogue,
    chunks: gl.tensor,
    heads: gl.tensor,
    semaphores: gl.tensor,
    result: gl.tensor,
    preactivation: gl.tensor,
    TRANSPOSED: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    for index in gl.static_range(2):
        ptx.prefetch_descriptor("hopper_narrow_matmul", index)
    stages = Stages.allocate(lhs.dtype, format, TRANSPOSED, CONFIG)
    producer = Producer(stages, rhs, lhs, stacks, blocks, schedule, (shares,) if CONFIG.stream_k else ())
    results = (result,) if preactivation is None else (result, preactivation)
    stores = Stores(results, epilogue_params, schedule, gl.to_tensor(chunks), format.bits, TRANSPOSED)
    handovers: gl.tuple = ()
    if CONFIG.stream_k:
        handovers = (Handover(heads, semaphores, (), 1, CONFIG.consumers, CONFIG.block_m, PRODUCER_WARPS),)
    if CONFIG.consumers == 2:
        gl.warp_specialize(
            [
                (consume, (stages, stores, handovers, 0, CONFIG)),
                (consume, (stages, stores, handovers, 1, CONFIG)),
                (produce, (producer, handovers, CONFIG)),
            ],
            [4, PRODUCER_WARPS],
            [208, 88],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (stages, stores, handovers, 0, CONFIG)),
                (consume, (stages, stores, handovers, 1, CONFIG)),
                (consume, (stages, stores, handovers, 2, CONFIG)),
                (consume, (stages, stores, handovers, 3, CONFIG)),
                (produce, (producer, handovers, CONFIG)),
            ],
            [4, 4, 4, PRODUCER_WARPS],
            [96, 96, 96, 96],
        )
