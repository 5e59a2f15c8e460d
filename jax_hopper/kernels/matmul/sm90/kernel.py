"""The kernel. It is persistent: one producer warp takes tiles and loads their operands for the consumers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from jax_hopper.kernels.matmul.epilogue import Epilogue
from jax_hopper.kernels.matmul.sm90.cluster_k import Reduction
from jax_hopper.kernels.matmul.sm90.consumer import consumer
from jax_hopper.kernels.matmul.sm90.producer import Producer, produce
from jax_hopper.kernels.matmul.sm90.stages import Stages
from jax_hopper.kernels.matmul.sm90.stores import Stores
from jax_hopper.kernels.matmul.sm90.stream_k import Handover, Shares
from jax_hopper.kernels.matmul.tile_scheduler import Schedule
from jax_hopper.kernels.sm90 import cluster, ptx


@gluon.jit
def _present(values: gl.tuple) -> gl.tuple:
    kept: gl.tuple = ()
    for index in gl.static_range(len(values)):
        if values[index] is not None:
            kept += (values[index],)
    return kept


@gluon.jit
def hopper_matmul(
    # These three come first, for assembly that names them.
    rhs: tma.tensor_descriptor,
    up: tma.tensor_descriptor,
    lhs: tma.tensor_descriptor,
    stacks: gl.tuple,
    schedule: Schedule,
    shares: Shares,
    counter: gl.tensor,
    epilogue_params: Epilogue,
    heads: gl.tensor,
    semaphores: gl.tensor,
    result: tma.tensor_descriptor,
    preactivation: tma.tensor_descriptor,
    up_sums: tma.tensor_descriptor,
    TRANSPOSED: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    if CONFIG.is_strip:
        for index in gl.static_range(2 if up is None else 3):
            ptx.prefetch_descriptor("hopper_matmul", index)
    stages = Stages.allocate((lhs.dtype, rhs.dtype), TRANSPOSED, lhs.block_shape[-1], CONFIG)
    producer = Producer(
        stages, lhs, _present((rhs, up)), result, stacks, schedule, _present((shares,)), _present((counter,))
    )
    written = _present((result, preactivation, up_sums))
    # Through which the sums of a tile pass from one CTA to another, if they do.
    exchanges: gl.tuple = ()
    if CONFIG.stream_k:
        exchanges = (Handover.allocate(heads, semaphores, CONFIG),)
    elif CONFIG.cluster_k > 1:
        exchanges = (Reduction.allocate(CONFIG),)
    stores: gl.tuple = ()
    for _ in gl.static_range(gl.constexpr(CONFIG.consumers)):
        stores += (Stores.allocate(written, epilogue_params, up is not None, CONFIG),)
    # In a cluster, Triton would pad the producer's warpgroup with three warps that never join.
    if CONFIG.consumers == 1 and CONFIG.ctas == 1:
        gl.warp_specialize(
            [(consumer, (stages, stores[0], exchanges, 0, CONFIG)), (produce, (producer, exchanges, CONFIG))], [1], [40]
        )
    elif CONFIG.consumers == 1:
        gl.warp_specialize(
            [
                (consumer, (stages, stores[0], exchanges, 0, CONFIG)),
                (produce, (producer, exchanges, CONFIG)),
                (cluster.join, ()),
                (cluster.join, ()),
            ],
            [1, 1, 2],
            [40, 40, 40],
        )
    elif CONFIG.ctas == 1:
        gl.warp_specialize(
            [
                (consumer, (stages, stores[0], exchanges, 0, CONFIG)),
                (consumer, (stages, stores[1], exchanges, 1, CONFIG)),
                (produce, (producer, exchanges, CONFIG)),
            ],
            [4, 1],
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (consumer, (stages, stores[0], exchanges, 0, CONFIG)),
                (consumer, (stages, stores[1], exchanges, 1, CONFIG)),
                (produce, (producer, exchanges, CONFIG)),
                (cluster.join, ()),
                (cluster.join, ()),
            ],
            [4, 1, 1, 2],
            [232, 40, 40, 40],
        )
