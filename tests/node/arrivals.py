"""Builds the Hopper kernels with arrivals at barriers that compute-sanitizer can follow.

Racecheck needs every lane to arrive. As shipped, a warp synchronises and then one lane arrives for it. The tool does
not carry the order from the first step to the second, so it reports the other lanes' use of a stage's metadata.

The tool also hangs if a warp waits for others between its arrival at the cluster's barrier and its wait there, so here
the matmul's producer does both at once.

Synccheck takes `cp.async.mbarrier.arrive` for a plain arrival, though that first raises the count that it lowers. So
for that tool, a producer that uses it waits for its own copies.
"""

import types

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from jax_hopper.kernels.attention.sm90 import token_scales
from jax_hopper.kernels.matmul.sm90 import producer
from jax_hopper.kernels.sm90 import cluster, pipeline, ptx


@gluon.jit
def _lanes_arrive(barrier, condition):
    gl.inline_asm(
        "{ .reg .b32 own; mov.b32 own, %cluster_ctarank; mapa.shared::cluster.u32 own, $0, own;"
        " @$1 mbarrier.arrive.shared::cta.b64 _, [own]; }",
        "r,b",
        [barrier, gl.to_tensor(condition)],
    )


@gluon.jit
def init(barrier, count: gl.constexpr):
    mbarrier.init(barrier, count=count * (32 + 1))


@gluon.jit
def expect(barrier, BYTES: gl.constexpr):
    _lanes_arrive(barrier, True)
    mbarrier.expect(barrier, BYTES)


@gluon.jit
def arrive_as_warp(barrier, condition=True):
    _lanes_arrive(barrier, condition)
    ptx.arrive_as_warp(barrier, condition)


@gluon.jit
def expect_as_warp(barrier, byte_count):
    _lanes_arrive(barrier, True)
    ptx.expect_as_warp(barrier, byte_count)


@gluon.jit
def arrive_in_all(barrier, CTAS: gl.constexpr, condition):
    # Only its own CTA reads the metadata, so the lanes make up the count there.
    for _ in gl.static_range(CTAS):
        _lanes_arrive(barrier, condition)
    cluster.arrive_in_all(barrier, CTAS, condition)


@gluon.jit
def _nothing():
    pass


@gluon.jit
def _wait_for_copies(barrier):
    gl.inline_asm("cp.async.wait_all;")


def _with(module, **replacements):
    changed = types.ModuleType(module.__name__)
    vars(changed).update(vars(module), **replacements)
    return changed


def with_every_lane():
    pipeline.mbarrier = _with(mbarrier, init=init, expect=expect)
    pipeline.ptx = _with(ptx, arrive_as_warp=arrive_as_warp, expect_as_warp=expect_as_warp)
    pipeline.cluster = _with(cluster, arrive_in_all=arrive_in_all)
    producer.cluster = _with(cluster, arrive=cluster.join, wait=_nothing)


def with_waits_for_copies():
    producer.ptx = token_scales.ptx = _with(ptx, await_copies=_wait_for_copies)


FLAGS = {"--every-lane": with_every_lane, "--wait-for-copies": with_waits_for_copies}
