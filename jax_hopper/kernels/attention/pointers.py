"""Arrays of shape [*batch, length, heads, size], read and written through pointers, and their products.

A head that is wider than a tile comes in parts. Products over the head loop over the parts, and each part of a result
has a CTA of its own, so registers and shared memory do not grow with the head.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax.lax import Precision

from jax_hopper.kernels.attention.lookups import per_position
from jax_hopper.kernels.common import intrinsics
from jax_hopper.kernels.common.strided import BatchMap, Strided, address, batch_map, divide, own_batch, strided
from jax_hopper.spec.attention.params import Inputs, Options, Spec, is_by_token, is_inference, is_short
from jax_hopper.toolchain.architectures import Feature
from jax_hopper.toolchain.target import Target

DTYPES = (jnp.bfloat16, jnp.float16, jnp.float32)
_WIDEST_ROW_BYTES = 512
# Three products of split operands. Plain TF32 is off by over 2e-3 on the large logits of real models.
_PRECISIONS = {Precision.DEFAULT: "bf16x3", Precision.HIGH: "bf16x3", Precision.HIGHEST: "tf32x3"}


class Pages(NamedTuple):
    table: Strided  # An entry that names no page reads as zeros.
    capacity: int  # Of a sequence, in rows.
    pool_size: int
    size: tl.constexpr


class PointerOperand(NamedTuple):
    base: Any
    batch: BatchMap
    length: int
    heads: int
    group_size: int
    live: Strided | None  # For each row, 0 if it is padding, which reads as zeros.
    pages: Pages | None
    size: tl.constexpr
    width: tl.constexpr  # Of its tiles.
    stages: tl.constexpr = tl.constexpr(1)  # Of a loop over the parts.
    terms: tl.constexpr = tl.constexpr(1)  # Two if it is `split`: each head's high term, and then its low one.


class TokenScales(NamedTuple):
    key: PointerOperand | None
    value: PointerOperand | None


class LoadedTile(NamedTuple):
    """One part of some rows of one head, and where to find the other parts."""

    part: tl.tensor
    rows: tl.tensor
    exist: tl.tensor
    low: tl.tensor | None  # If the operand is `split`, and `part` its high term.


def why_not(spec: Spec, target: Target) -> str | None:
    """For any kernel that reads its operands so."""
    if (dtype := spec.inputs.query.dtype) not in DTYPES:
        return f"takes bfloat16, float16 and float32, got {dtype}"
    if spec.options.precision not in _PRECISIONS:
        return f"takes a precision of default, high or highest, got {spec.options.precision}"
    if jnp.float8_e4m3fn in (spec.inputs.key.dtype, spec.inputs.value.dtype) and not target.has(Feature.FLOAT8):
        return f"cannot read float8_e4m3fn on {target.name}"
    return None


def precision(spec: Spec) -> str | None:
    return _PRECISIONS.get(spec.options.precision) if spec.inputs.query.dtype == jnp.float32 else None


def width(array: jax.Array, query: jax.Array) -> int:
    return min(whole_width(array.shape[-1]), _WIDEST_ROW_BYTES // query.dtype.itemsize)


def whole_width(size: int) -> int:
    return max(16, int(triton.next_power_of_2(size)))


def parts(operand: PointerOperand) -> int:
    return int(triton.cdiv(operand.size.value, operand.width.value))


def is_wide(spec: Spec) -> bool:
    """Whether a head comes in parts."""
    return any(x.shape[-1] > width(x, spec.inputs.query) for x in spec.inputs[1:3])


def is_split(spec: Spec) -> bool:
    """Splitting copies the operands, which pays once each row is read several times.

    All the passes of a call decide alike, since their scores must agree to the bit.
    """
    fewest = min(x.shape[-3] for x in spec.inputs[:2])
    is_long = fewest >= 128 if is_wide(spec) else fewest >= 512 if is_inference(spec) else not is_short(spec.inputs)
    return precision(spec) == "bf16x3" and is_long and spec.options.page_size is None


def split(spec: Spec, operand: PointerOperand) -> PointerOperand:
    """Float32 as the sum of two bfloat16 terms, if the call `is_split`. Its tiles then bypass the registers."""
    if not is_split(spec):
        return operand
    whole = operand.base[..., None, :]
    # XLA would take two passes over a `stack`, or over a choice between finished terms.
    is_high = jax.lax.broadcasted_iota(jnp.int32, (*[1] * (whole.ndim - 2), 2, 1), whole.ndim - 2) == 0
    terms = whole - jnp.where(is_high, 0, _high(whole))
    return operand._replace(base=terms.astype(jnp.bfloat16), terms=tl.constexpr(2))


def high_and_low(array: jax.Array) -> tuple[jax.Array, jax.Array]:
    return array.astype(jnp.bfloat16), (array - _high(array)).astype(jnp.bfloat16)


def _high(array: jax.Array) -> jax.Array:
    # XLA would drop a cast to bfloat16 and back.
    return jax.lax.reduce_precision(array, 8, 7)


def in_parts[Tree](tree: Tree, most_width: int | None, stages: int = 1) -> Tree:
    """With every operand in parts of at most that width.

    The parts set the order of a float32 product's terms, so all the passes of a call take their scores in the same.
    """

    def cut(x: Any) -> Any:
        if most_width is None or not isinstance(x, PointerOperand):
            return x
        return x._replace(width=tl.constexpr(min(whole_width(x.size.value), most_width)), stages=tl.constexpr(stages))

    return cast(Tree, jax.tree.map(cut, tree, is_leaf=lambda x: isinstance(x, PointerOperand)))


def operand_of(
    array: jax.Array, query: jax.Array, batch: tuple[int, ...], live: jax.Array | None, pages: Pages | None = None
) -> PointerOperand:
    """An operand that serves `batch` and the query's heads, of which it may have fewer, in the query's dtype."""
    length, heads, size = array.shape[-3:]
    rows = per_position(live, pages.capacity if pages else length, batch)
    place = batch_map(array.shape[:-3], batch), length, heads, query.shape[-2] // heads
    return PointerOperand(array, *place, rows, pages, tl.constexpr(size), tl.constexpr(width(array, query)))


def qkv(
    options: Options, inputs: Inputs, batch: tuple[int, ...], live: tuple[jax.Array | None, ...]
) -> tuple[PointerOperand, PointerOperand, PointerOperand]:
    """The query, the key and the value, whose rows are `live`."""
    pages = None
    if inputs.page_table is not None and (size := options.page_size):
        table = strided(inputs.page_table[..., None, None, :], batch)
        pages = Pages(table, inputs.page_table.shape[-1] * size, inputs.key.shape[-3] // size, tl.constexpr(size))
    return (
        operand_of(inputs.query, inputs.query, batch, live[0]),
        operand_of(inputs.key, inputs.query, batch, live[1], pages),
        operand_of(inputs.value, inputs.query, batch, live[2], pages),
    )


def token_scales(inputs: Inputs, operands: Sequence[PointerOperand], batch: tuple[int, ...]) -> TokenScales:
    """For the key and the value. Each is an operand of one column, whose padding reads as zeros."""

    def of(scale: jax.Array | None, own: PointerOperand) -> PointerOperand | None:
        if scale is None or not is_by_token(scale):
            return None
        column = operand_of(scale[..., None], inputs.query, batch, None, own.pages)
        return column._replace(live=own.live, width=tl.constexpr(1))

    return TokenScales(*map(of, (inputs.key_scale, inputs.value_scale), operands))


@triton.jit
def between(operand: PointerOperand, batch: tl.tensor, head: tl.tensor, start: tl.tensor, stop: tl.tensor) -> tl.tuple:
    """One head of one sequence. Its rows outside those bounds read as zeros."""
    first = own_batch(operand.batch, batch).to(tl.int64) * operand.length * operand.heads
    return (
        operand.base + (first + divide(head, operand.group_size)[0]) * (operand.size * operand.terms),
        batch,
        start,
        stop,
    )


@triton.jit
def at(operand: PointerOperand, batch: tl.tensor, head: tl.tensor) -> tl.tuple:
    length = operand.length
    if operand.pages is not None:
        length = operand.pages.capacity
    return between(operand, batch, head, 0, length)


@triton.jit
def _load_part(
    operand: PointerOperand, rows: tl.tensor, exist: tl.tensor, part: tl.tensor, EVICTION: tl.constexpr = ""
) -> LoadedTile:
    columns, inside = tl.arange(0, operand.width)[None, :], exist
    if operand.size > operand.width:
        columns += part * operand.width
    if operand.size != operand.width:
        inside &= columns < operand.size
    high = tl.load(rows + columns, inside, 0.0, eviction_policy=EVICTION)
    if high.dtype == tl.float8e5:
        # Triton's cast to bfloat16 would make NaN and infinities finite.
        high = high.to(tl.float16)
    elif high.dtype == tl.int8:
        high = intrinsics.int8_to_float16(high)
    if operand.terms == 1:
        return LoadedTile(high, rows, exist, None)
    else:
        return LoadedTile(high, rows, exist, tl.load(rows + operand.size + columns, inside, 0.0))


@triton.jit
def part_of(operand: PointerOperand, first: LoadedTile, part: tl.tensor) -> tl.tensor:
    """Any part of the rows whose first part has been loaded."""
    if operand.size <= operand.width:
        return first.part
    else:
        return _load_part(operand, first.rows, first.exist, part).part


@triton.jit
def load(
    operand: PointerOperand,
    head: tl.tuple,
    row: tl.tensor,
    part: tl.tensor,
    ROWS: tl.constexpr,
    is_partial: tl.tensor = True,
    EVICTION: tl.constexpr = "",
) -> LoadedTile:
    """`row` is a multiple of `ROWS`. Only a partial block can hold padding."""
    base, batch, start, stop = head
    numbers = row + tl.arange(0, ROWS)[:, None]
    exist = (start <= numbers) & (numbers < stop)
    if operand.live is not None:
        exist &= tl.load(address(operand.live, batch, 0, 0, numbers), is_partial, 1) != 0
    if operand.pages is not None:
        SIZE: tl.constexpr = operand.pages.size
        owners = row if SIZE % ROWS == 0 else numbers
        entries = address(operand.pages.table, batch, 0, 0, owners.to(tl.uint32) // SIZE) + tl.zeros_like(owners)
        page = tl.load(entries, owners < stop, -1)
        exist &= (page >= 0) & (page < operand.pages.pool_size)
        numbers = page * SIZE + (numbers.to(tl.uint32) % SIZE).to(tl.int32)
    rows = base + numbers.to(tl.int64) * operand.heads * (operand.size * operand.terms)
    return _load_part(operand, rows, exist, part, EVICTION)


@triton.jit
def load_at(operand: PointerOperand, place: tl.tuple, ROWS: tl.constexpr, is_partial: tl.tensor = True) -> LoadedTile:
    batch, row, head, part = place
    return load(operand, at(operand, batch, head), row, part, ROWS, is_partial)


@triton.jit
def load_scales(scales: PointerOperand, place: tl.tuple, row: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """A column of `token_scales`. `place` is the batch, the head and any bounds."""
    head = at(scales, *place) if len(place) == 2 else between(scales, *place)
    return load(scales, head, row, 0, ROWS).part.to(tl.float32)


@triton.jit
def load_scales_as_row(scales: PointerOperand, place: tl.tuple, first: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    return tl.trans(load_scales(scales, place, first, COLUMNS))


@triton.jit
def load_rows(
    operand: PointerOperand, batch: tl.tensor, positions: tl.tensor, heads: tl.tensor, exist: tl.tensor, part: tl.tensor
) -> LoadedTile:
    """Each row has a position and a head of its own."""
    rows = at(operand, batch, heads)[0] + positions.to(tl.int64) * operand.heads * operand.size
    return _load_part(operand, rows, exist, part)


@triton.jit
def _add_product(
    lhs: LoadedTile, rhs: LoadedTile, sums: tl.tensor, PRECISION: tl.constexpr, MIRRORS: tl.constexpr
) -> tl.tensor:
    if lhs.low is None:
        return tl.dot(lhs.part, tl.trans(rhs.part.to(lhs.part.dtype)), sums, input_precision=PRECISION)
    else:
        first, second = (lhs.low, rhs.part), (lhs.part, rhs.low)
        if MIRRORS:
            first, second = second, first
        sums = tl.dot(second[0], tl.trans(second[1]), tl.dot(first[0], tl.trans(first[1]), sums))
        return tl.dot(lhs.part, tl.trans(rhs.part), sums)


@triton.jit
def product(
    like: PointerOperand, lhs: LoadedTile, rhs: LoadedTile, PRECISION: tl.constexpr, MIRRORS: tl.constexpr = False
) -> tl.tensor:
    """`lhs @ rhs.T` over the whole head. If it `MIRRORS`, it has the very bits of `rhs @ lhs.T`."""
    if MIRRORS and PRECISION is not None and lhs.low is None:
        # Triton splits these itself, and the order of its terms depends on which operand is on the left.
        sums = tl.trans(product(like, rhs, lhs, PRECISION))
    else:
        sums = tl.zeros([lhs.part.shape[0], rhs.part.shape[0]], tl.float32)
        if like.size <= like.width:
            sums = _add_product(lhs, rhs, sums, PRECISION, MIRRORS)
        else:
            for part in tl.range((like.size + like.width - 1) // like.width, num_stages=like.stages):
                own, other = _load_part(like, lhs.rows, lhs.exist, part), _load_part(like, rhs.rows, rhs.exist, part)
                sums = _add_product(own, other, sums, PRECISION, MIRRORS)
    return sums


@triton.jit
def in_terms(weights: tl.tensor, query: PointerOperand) -> tl.tuple:
    """Rounded or `split` as the query is."""
    high = weights.to(query.base.dtype.element_ty)
    if query.terms == 1:
        return (high,)
    else:
        return high, (weights - high.to(tl.float32)).to(high.dtype)


@triton.jit
def add_terms(terms: tl.tuple, tile: LoadedTile, sums: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`sums + weights @ tile`, for weights `in_terms`."""
    if len(terms) == 2:
        sums = tl.dot(terms[0], tile.low, tl.dot(terms[1], tile.part, sums))
    OWN: tl.constexpr = PRECISION if terms[0].dtype == tl.float32 else None
    return tl.dot(terms[0], tile.part.to(terms[0].dtype), sums, input_precision=OWN)


@triton.jit
def accumulate(terms: tl.tuple, tile: LoadedTile, acc: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """As `add_terms`, for a long sum."""
    if len(terms) == 1:
        return add_terms(terms, tile, acc, PRECISION)
    else:
        # Tensor cores truncate as they add, which would show in float32. Triton folds a plain sum into the product.
        return tl.fma(add_terms(terms, tile, tl.zeros_like(acc), PRECISION), 1.0, acc)


@triton.jit
def store(
    base: tl.tensor, sizes: tl.tuple, place: tl.tuple, sums: tl.tensor, SIZE: tl.constexpr, ADDS: tl.constexpr = False
) -> None:
    length, heads = sizes
    batch, row, head, part = place
    rows = row + tl.arange(0, sums.shape[0])[:, None]
    columns = part * sums.shape[1] + tl.arange(0, sums.shape[1])[None, :]
    pointers = base + ((batch.to(tl.int64) * length + rows) * heads + head) * SIZE + columns
    if ADDS:
        tl.atomic_add(pointers, sums, (rows < length) & (columns < SIZE), sem="relaxed")
    else:
        tl.store(pointers, sums.to(base.dtype.element_ty), (rows < length) & (columns < SIZE))
