"""The kernel. It is persistent: a producer takes tiles and loads their operands for the consumers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from jax_hopper.kernels.matmul.epilogue import Epilogue
from jax_hopper.kernels.matmul.sm90 import indexed
from jax_hopper.kernels.matmul.sm90.cluster_k import Reduction
from jax_hopper.kernels.matmul.sm90.consumer import consumer
from jax_hopper.kernels.matmul.sm90.producer import Producer, produce
from jax_hopper.kernels.matmul.sm90.pullback import PullbackParams, PullbackStores
from jax_hopper.kernels.matmul.sm90.softmax import SoftmaxParams, SoftmaxStores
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
    up_start: gl.tensor,
    second: gl.tuple,
    gathers: gl.tuple,
    scales: gl.tuple,
    order: indexed.Rows,
    softmax: SoftmaxParams,
    pullback: PullbackParams,
    epilogue_params: Epilogue,
    addend: tma.tensor_descriptor,
    heads: gl.tensor,
    semaphores: gl.tensor,
    scattered_result: gl.tensor,
    scattered_preactivation: gl.tensor,
    scattered_up_sums: gl.tensor,
    hidden: gl.tensor,
    sums_grad: gl.tensor,
    up_grad: gl.tensor,
    partials: gl.tensor,
    result: tma.tensor_descriptor,
    preactivation: tma.tensor_descriptor,
    up_sums: tma.tensor_descriptor,
    TRANSPOSED: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    if CONFIG.is_strip:
        for index in gl.static_range(2 if up is None else 3):
            ptx.prefetch_descriptor("hopper_matmul", index)
    WARPS: gl.constexpr = 1 if gathers[0] is None and gathers[1] is None else indexed.WARPS
    stages = Stages.allocate((lhs.dtype, rhs.dtype), TRANSPOSED, lhs.block_shape[-1], WARPS, CONFIG)
    written = _present((addend, result, preactivation, up_sums))
    producer = Producer(
        stages,
        lhs,
        _present((rhs, up)),
        _present((up_start,)),
        _present(second),
        written[:1],
        stacks,
        gathers,
        _present(scales),
        schedule,
        _present((shares,)),
        _present((counter,)),
    )
    # Through which the sums of a tile pass from one CTA to another, if they do.
    exchanges: gl.tuple = ()
    if CONFIG.stream_k:
        exchanges = (Handover.allocate(heads, semaphores, CONFIG),)
    elif CONFIG.cluster_k > 1:
        exchanges = (Reduction.allocate(CONFIG),)
    HALF: gl.constexpr = CONFIG.block_n // 2
    stores: gl.tuple = ()
    for _ in gl.static_range(gl.constexpr(CONFIG.consumers)):
        plain = Stores(
            written,
            _present((scattered_result, scattered_preactivation, scattered_up_sums)),
            _present((order,)),
            Stores.allocate_staging(written),
            epilogue_params,
            HALF,
            up is not None,
            addend is not None,
        )
        if softmax is not None:
            stores += (SoftmaxStores(softmax, _present((partials,)), plain, HALF),)
        elif pullback is not None:
            grads, staging = _present((sums_grad, up_grad)), PullbackStores.allocate_staging(lhs.dtype, HALF)
            stores += (PullbackStores(pullback, order, epilogue_params, hidden, grads, partials, staging, HALF),)
        else:
            stores += (plain,)
    # Gathering along K takes two steps' indices.
    REGISTERS: gl.constexpr = [224, 56] if WARPS > 1 and TRANSPOSED[0] else [232, 40]
    # In a cluster, Triton would pad the producer's warpgroup with three warps that never join.
    if CONFIG.consumers == 1 and CONFIG.ctas == 1:
        gl.warp_specialize(
            [(consumer, (stages, stores[0], exchanges, 0, CONFIG)), (produce, (producer, exchanges, CONFIG))],
            [WARPS],
            [REGISTERS[1]],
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
            [4, WARPS],
            REGISTERS,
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
