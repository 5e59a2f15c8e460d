"""The two small kernels around the backward kernel. A block of either takes 64 queries of one head.

What lies between them is padded to whole blocks of queries, and ordered by batch, head and query.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jax_hopper.kernels.attention.hopper.operands import Dense
from jax_hopper.kernels.attention.hopper.softmax import LOG2E
from jax_hopper.kernels.hopper import fragments
from jax_hopper.kernels.hopper.fragments import ROWS
from jax_hopper.kernels.hopper.schedule import divide


@gluon.jit
def _locate(sizes: gl.tuple) -> tuple[gl.tensor, gl.tensor, gl.tensor, gl.tensor]:
    """The batch, first query, head and padded place of this block. Neighbours take neighbouring heads."""
    _, heads, padded_length = sizes
    rest, head = divide(gl.program_id(0), heads)
    batch, block = divide(rest, padded_length // ROWS)
    return batch, block * ROWS, head, ((batch * heads + head).to(gl.int64) * (padded_length // ROWS) + block) * ROWS


@gluon.jit
def attention_backward_prepare(
    output: gl.tensor,
    output_grad: gl.tensor,
    saved: gl.tuple,
    sizes: gl.tuple,
    control: gl.tensor,
    offsets: gl.tensor,
    shifts: gl.tensor,
    deltas: gl.tensor,
    query_sums: gl.tensor,
    SIZE: gl.constexpr,
) -> None:
    """`saved` holds the log-sums, the shifts and, if it has one, the gradient of the log-sums."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    length, heads, _ = sizes
    batch, first_row, head, place = _locate(sizes)
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    exists = first_row + rows < length
    at = (batch, first_row + rows[:, None], head)
    columns = gl.arange(0, SIZE, gl.SliceLayout(0, LAYOUT))[None, :]
    outputs = gl.load(Dense(output, length, heads, SIZE).address(*at) + columns, exists[:, None], 0.0)
    grads = gl.load(Dense(output_grad, length, heads, SIZE).address(*at) + columns, exists[:, None], 0.0)
    saved_at = (batch * heads + head).to(gl.int64) * length + first_row + rows
    log_sum = gl.load(saved[0] + saved_at, exists, float("-inf"))
    shift = gl.load(saved[1] + saved_at, exists, 0.0)
    delta = gl.sum(outputs.to(gl.float32) * grads.to(gl.float32), 1)
    if len(saved) == 3:
        delta -= gl.load(saved[2] + saved_at, exists, 0.0)
    # An infinite offset gives no weight to a query that sees nothing, or that is only padding.
    sees_nothing = log_sum == float("-inf")
    gl.store(offsets + place + rows, gl.where(sees_nothing, float("inf"), log_sum * LOG2E))
    gl.store(deltas + place + rows, gl.where(sees_nothing, 0.0, delta))
    gl.store(shifts + place + rows, shift)
    gl.store(control + 1 + 0 * rows, 1, mask=shift != 0)
    gl.store(query_sums + place * SIZE + gl.arange(0, ROWS * SIZE, fragments.THREAD_ORDER), 0.0)


@gluon.jit
def attention_backward_finish(
    query_sums: gl.tensor, sizes: gl.tuple, scale: gl.tuple, query_grad: gl.tensor, SIZE: gl.constexpr
) -> None:
    length, heads, _ = sizes
    batch, first_row, head, place = _locate(sizes)
    sums = gl.load(query_sums + place * SIZE + gl.arange(0, ROWS * SIZE, fragments.THREAD_ORDER))
    Dense(query_grad, length, heads, SIZE).store(
        batch, first_row, head, 0, fragments.from_thread_order(sums * scale[0])
    )
