"""A cache's scales for each token, which the producer copies to where the consumers find the other vectors.

It uses `cp.async`, which unlike TMA takes single words. So they are read in place, through any page table.
"""

from typing import NamedTuple

import jax.numpy as jnp
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jax_hopper.kernels.attention.lookups import look_up
from jax_hopper.kernels.attention.sm90.operands import TmaOperand
from jax_hopper.kernels.attention.sm90.zero_fill import PaddedRows
from jax_hopper.kernels.common.strided import Strided, address, divide, strided
from jax_hopper.kernels.sm90 import ptx
from jax_hopper.spec.attention.params import Inputs, token_scales

_LANES = gl.constexpr(32)


class TokenScales(NamedTuple):
    array: Strided  # Its columns are the heads.
    group_size: int


def of(inputs: Inputs, batch: tuple[int, ...]) -> dict[str, TokenScales]:
    return {
        name: TokenScales(strided(x.astype(jnp.float32)[..., None, :, :], batch), inputs.query.shape[-2] // x.shape[-1])
        for name, x in token_scales(inputs).items()
    }


@gluon.jit
def slots(value: TmaOperand, batch: gl.tensor, rows: PaddedRows, length: gl.tensor) -> gl.tuple:
    """Where each lane finds its tokens of a block. For padding it is negative."""
    first = rows.first + ptx.lane()
    found: gl.tuple = ()
    for group in gl.static_range(value.rows // _LANES):
        slot = first + _LANES * group
        if value.pages is None:
            slot = gl.where(slot < length, slot, -1)
        else:
            entry, within = divide(slot, gl.to_tensor(value.pages.size))
            slot = look_up(value.pages.table, batch, 0, entry) * value.pages.size + within
        found += (gl.where(rows.word >> group & 1 == 0, slot, -1),)
    return found


@gluon.jit
def copy(scales: gl.tuple, place: gl.tuple, targets: gl.tuple, barrier: gl.shared_memory_descriptor) -> None:
    """`place` is the batch, the head and the `slots`. Padding gets zeros, since its scales may be NaN."""
    (batch, head, found), lane = place, ptx.lane()
    for at in gl.static_range(len(scales)):
        own_head = divide(head, scales[at].group_size)[0]
        for group in gl.static_range(len(found)):
            source = address(scales[at].array, batch, 0, gl.maximum(found[group], 0), own_head)
            gl.inline_asm(
                "{ .reg .b32 place; add.u32 place, $0, $1; cp.async.ca.shared.global [place], [$2], 4, $3; }",
                "r,r,l,b",
                [targets[at], 4 * (_LANES * group + lane), source, found[group] < 0],
            )
    ptx.await_copies(barrier)
    # One lane will then arrive for all.
    gl.inline_asm("bar.warp.sync -1;")


@gluon.jit
def largest(vector: gl.shared_memory_descriptor, earlier: gl.tensor) -> gl.tensor:
    """Of the magnitudes of a block's scales and `earlier`. A warp finds the largest integer in one instruction."""
    own = gl.abs(vector.load(gl.BlockedLayout([vector.shape[0] // _LANES], [32], [4], [0])))
    return gl.maximum(earlier, gl.max(own.to(gl.int32, bitcast=True), 0).to(gl.float32, bitcast=True))
