"""Keeps a long row's sums exact enough for the output's remainder.

Tensor cores truncate as they add, so a sum shrinks by more the longer it grows. Every `KEYS` keys, a warpgroup adds its
accumulators to true float32 totals and starts them afresh. It has no registers for the totals, so they live in L2.
"""

import jax
import jax.numpy as jnp
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jax_hopper.kernels.hopper import fragments, row_sums

# Over so many, truncation costs the query's gradient about as much as rounding the remainder does.
KEYS = gl.constexpr(3072)


def totals_type(warpgroups: int, width: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((warpgroups, fragments.ROWS.value * (width + row_sums.COLUMNS.value)), jnp.float32)


@gluon.jit
def _places(totals: gl.tensor, warpgroup: gl.tensor, sums: gl.tuple, PART: gl.constexpr) -> gl.tensor:
    WIDTH: gl.constexpr = sums[0].shape[1]
    first = totals + (warpgroup * (WIDTH + row_sums.COLUMNS) + PART * WIDTH) * fragments.ROWS
    return first + gl.arange(0, fragments.ROWS * sums[PART].shape[1], fragments.THREAD_ORDER)


@gluon.jit
def with_totals(totals: gl.tensor, warpgroup: gl.tensor, sums: gl.tuple, decay: gl.tensor) -> gl.tuple:
    """`decay` is that of each row's weights since the totals were stored."""
    added: gl.tuple = ()
    for part in gl.static_range(len(sums)):
        earlier = fragments.from_thread_order(gl.load(_places(totals, warpgroup, sums, part)))
        added += (gl.fma(earlier, fragments.along_rows(decay, earlier), sums[part]),)
    return added


@gluon.jit
def store(totals: gl.tensor, warpgroup: gl.tensor, sums: gl.tuple) -> None:
    """Each thread reads back only what it wrote, so no fence is needed."""
    for part in gl.static_range(len(sums)):
        gl.store(_places(totals, warpgroup, sums, part), fragments.in_thread_order(sums[part]))
