"""Small kernels such as users write, and a reader of what a call sends to jaxlib."""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell, hopper

from tests.kernels.compare import payloads
from tests.machine import lower_for_cuda


def payload(function, *arguments):
    return next(payloads(lower_for_cuda(function, *arguments).as_text()))


@triton.jit
def copy(x, y):
    tl.store(y + tl.arange(0, 64), tl.load(x + tl.arange(0, 64)))


@triton.jit
def add_to(x, WIDTH: tl.constexpr, count, y):
    at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    tl.store(y + at, tl.load(y + at, at < count) + tl.load(x + at, at < count), at < count)


@triton.jit
def square(x, y, SIZE: tl.constexpr, TWICE: tl.constexpr = False):
    at = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    matrix = tl.load(x + at)
    product = tl.dot(matrix, matrix)
    if TWICE:
        product = tl.dot(product.to(matrix.dtype), matrix)
    tl.store(y + at, product)


@triton.jit
def through_float8(x, y):
    tl.store(y + tl.arange(0, 64), tl.load(x + tl.arange(0, 64)).to(tl.float8e4nv).to(tl.float32))


@triton.jit
def described_here(x, y):
    tile = tl.make_tensor_descriptor(x, [64, 64], [64, 1], [64, 64]).load([0, 0])
    tl.make_tensor_descriptor(y, [64, 64], [64, 1], [64, 64]).store([0, 0], tile + 1)


@triton.jit
def gather(x, y):
    rows = x.gather(63 - tl.arange(0, 64), 0)
    tl.store(y + tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :], rows)


@triton.jit
def scatter(x, y):
    x.scatter(tl.load(y + tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]), 63 - tl.arange(0, 64), 0)


@gluon.jit
def assembly(x, y, CODE: gl.constexpr):
    gl.inline_asm(CODE)


@gluon.jit
def tensor_memory(x, y):
    memory = blackwell.allocate_tensor_memory(gl.float32, [128, 64], blackwell.TensorMemoryLayout([128, 64], 1))
    gl.store(y, gl.sum(gl.sum(memory.load(), 1), 0))


@gluon.jit
def _square_tile(tile, barrier, y):
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])
    hopper.mbarrier.wait(barrier, 0)
    product = hopper.warpgroup_mma(tile, tile, gl.zeros([64, 64], gl.float32, LAYOUT))
    rows, columns = gl.arange(0, 64, gl.SliceLayout(1, LAYOUT)), gl.arange(0, 64, gl.SliceLayout(0, LAYOUT))
    gl.store(y + rows[:, None] * 64 + columns[None, :], product)


@gluon.jit
def _load_tile(x, tile, barrier):
    hopper.mbarrier.expect(barrier, x.block_type.nbytes)
    hopper.tma.async_load(x, [0, 0], barrier, tile)


@gluon.jit
def specialised_square(x, y):
    """It hangs unless its worker warp is launched."""
    tile, barrier = gl.allocate_shared_memory(x.dtype, [64, 64], x.layout), hopper.mbarrier.allocate_mbarrier()
    hopper.mbarrier.init(barrier, count=1)
    gl.warp_specialize([(_square_tile, (tile, barrier, y)), (_load_tile, (x, tile, barrier))], [1], [40])


@triton.jit
def farthest(x, out):
    """Of three rows of integers, from zero."""
    at = tl.arange(0, 128)
    first, second, third = [tl.abs(tl.load(x + 128 * row + at)) for row in (0, 1, 2)]
    tl.store(out + at, tl.maximum(tl.maximum(first, second), third))
