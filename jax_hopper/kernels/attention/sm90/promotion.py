"""Keeps a long row's sums exact enough for the output's remainder.

Tensor cores truncate as they add, so a sum shrinks by more the longer it grows. Every `KEYS` keys, a warpgroup adds its
accumulators to true float32 totals and starts them afresh. It has no registers for the totals, so they live in L2.
"""

import jax
import jax.numpy as jnp
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jax_hopper.kernels.sm90 import fragments, row_sums

# Over so many, truncation costs the query's gradient about as much as rounding the remainder does.
KEYS = gl.constexpr(3072)


def totals_type(warpgroups: int, width: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((warpgroups, fragments.ROWS.value * (width + row_sums.COLUMNS.value)), jnp.float32)


@gluon.jit
def _places(totals: gl.tensor, warpgroup: gl.tensor, acc: gl.tuple, PART: gl.constexpr) -> gl.tensor:
    WIDTH: gl.constexpr = acc[0].shape[1]
    first = totals + (warpgroup * (WIDTH + row_sums.COLUMNS) + PART * WIDTH) * fragments.ROWS
    return first + gl.arange(0, fragments.ROWS * acc[PART].shape[1], fragments.THREAD_ORDER)


@gluon.jit
def with_totals(totals: gl.tensor, warpgroup: gl.tensor, acc: gl.tuple, rescale: gl.tensor) -> gl.tuple:
    """`rescale` is how far each row's weights have shrunk since the totals were stored."""
    added: gl.tuple = ()
    for part in gl.static_range(len(acc)):
        earlier = fragments.from_thread_order(gl.load(_places(totals, warpgroup, acc, part)))
        added += (gl.fma(earlier, fragments.along_rows(rescale, earlier), acc[part]),)
    return added


@gluon.jit
def store(totals: gl.tensor, warpgroup: gl.tensor, acc: gl.tuple) -> None:
    """Each thread reads back only what it wrote, so no fence is needed."""
    for part in gl.static_range(len(acc)):
        gl.store(_places(totals, warpgroup, acc, part), fragments.in_thread_order(acc[part]))
