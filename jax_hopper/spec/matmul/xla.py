"""Products in plain JAX."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_hopper.spec.matmul import float8
from jax_hopper.spec.matmul.params import (
    FLOAT8_TYPES,
    HALF_TYPES,
    Activation,
    Inputs,
    MatmulSpec,
    finish,
    group_bounds,
    group_tiles,
)
from jax_hopper.spec.matmul.unfused import unfused
from jax_hopper.spec.precision import Settled, is_algorithm

_FEWEST_ROWS = 8  # In a tile of a ragged product.


def compute(
    product: Callable[..., Any],
    inputs: Inputs,
    activation: Activation | None,
    dtype: Any,
    precision: Settled,
    has_vector: bool,
) -> dict[str, jax.Array]:
    """`product` takes two operands and the options of JAX's own. From packed weights it gives both sums.

    `has_vector` says that it may have one row, or one column.
    """
    is_bare = activation is None and inputs.given().keys() <= {"lhs", "rhs", "group_sizes"}
    # Asking for a narrow result spares a pass over it. But XLA would then multiply a vector in 16 bits, and on a CPU
    # sum some layouts so.
    is_direct = is_bare and dtype in HALF_TYPES and not has_vector and jax.default_backend() != "cpu"
    wide = jnp.float32 if dtype.itemsize < 4 and not is_direct else dtype
    lhs, *rhs_arrays = inputs.operands().values()
    if not is_algorithm(precision):
        # Widening is exact, where XLA's own float8 product would sum in about 14 bits.
        lhs, *rhs_arrays = (x.astype(jnp.bfloat16) if x.dtype in FLOAT8_TYPES else x for x in (lhs, *rhs_arrays))
    # On a GPU, XLA's "high" is TF32, as its default is.
    level = jax.lax.Precision.HIGHEST if precision == jax.lax.Precision.HIGH else precision
    with jax.numpy_dtype_promotion("standard"):
        sums = [product(lhs, rhs, precision=level, preferred_element_type=wide) for rhs in rhs_arrays]
        results = finish(inputs, activation, *jax.tree.leaves(sums))
    return {name: x.astype(dtype) for name, x in results.items() if x is not None}


def ragged_dot(lhs: jax.Array, rhs: jax.Array, group_sizes: jax.Array, precision: Settled, **options: Any) -> jax.Array:
    if not is_algorithm(precision):
        return jax.lax.ragged_dot(lhs, rhs, group_sizes, precision, **options)
    # On a GPU, JAX's own drops the algorithm. This is the dense product to which XLA expands it.
    bounds, rows = group_bounds(group_sizes, len(lhs))[:, None, None], jnp.arange(len(lhs), dtype=jnp.int32)
    inside = (bounds[:-1] <= rows[None, :, None]) & (rows[None, :, None] < bounds[1:])
    spread = jnp.where(inside, lhs[None], jnp.zeros((), lhs.dtype))
    return jax.lax.dot_general(spread, rhs, (((0, 2), (0, 1)), ((), ())), precision, **options)


def multiply(spec: MatmulSpec) -> dict[str, jax.Array]:
    return unfused(float8.quantized(spec).dequantized(), _multiply)


def _multiply(spec: MatmulSpec) -> dict[str, jax.Array]:
    def product(lhs: jax.Array, rhs: jax.Array, **options: Any) -> jax.Array:
        lhs, rhs = lhs.mT if spec.lhs_transposed else lhs, rhs.mT if spec.rhs_transposed else rhs
        if spec.inputs.group_sizes is None:
            return jnp.matmul(lhs, rhs, **options)
        if not spec.batch:
            return _ragged(spec, lhs, rhs, spec.inputs.group_sizes, **options)
        rank, arrays = len(spec.batch), (lhs, rhs, spec.inputs.group_sizes)
        whole = (jnp.broadcast_to(x, spec.batch + x.shape[rank:]) for x in arrays)
        sums = jax.vmap(functools.partial(_ragged, spec, **options))(*(jax.lax.collapse(x, 0, rank) for x in whole))
        return sums.reshape(spec.batch + sums.shape[1:])

    def parts(*operands: jax.Array, **options: Any) -> Any:
        return jnp.split(product(*operands, **options), 1 + spec.is_packed, -1)

    has_vector = 1 in spec.shape[-2:]
    results = compute(parts, spec.inputs, spec.activation, spec.dtype, spec.precision, has_vector)
    return {name: jnp.broadcast_to(results[name], spec.shape) for name in spec.written}


def _ragged(spec: MatmulSpec, lhs: jax.Array, rhs: jax.Array, sizes: jax.Array, **options: Any) -> jax.Array:
    """JAX's own multiplies every group by zeros in place of the others' rows, which spreads one group's NaN to all."""
    bounds = group_bounds(sizes, lhs.shape[-2 if spec.ragged == "rows" else -1])
    if spec.ragged == "rows":
        return _by_tiles(lhs[0], rhs, bounds, **options)[None]

    def of_group(ends: tuple[jax.Array, jax.Array]) -> jax.Array:
        terms = jnp.arange(rhs.shape[-2], dtype=jnp.int32)
        inside = (ends[0] <= terms) & (terms < ends[1])
        return jnp.matmul(jnp.where(inside[None], lhs[0], 0), jnp.where(inside[:, None], rhs[0], 0), **options)

    return jax.lax.map(of_group, (bounds[:-1], bounds[1:]))


def _by_tiles(lhs: jax.Array, rhs: jax.Array, bounds: jax.Array, **options: Any) -> jax.Array:
    """Each group's rows are cut into tiles, of which there are at most twice as many as groups."""
    if not (length := len(lhs)) or not (groups := len(rhs)):
        return jnp.matmul(lhs[:, :0], jnp.zeros((0, rhs.shape[-1]), rhs.dtype), **options)
    height, starts, stops = max(-(-length // groups), _FEWEST_ROWS), bounds[:-1], bounds[1:]
    count, rows = length // height + min(groups, length), jnp.arange(length, dtype=jnp.int32)
    firsts, _, owners = group_tiles(starts, stops, height, count, jnp.arange(groups, dtype=jnp.int32)[None])
    tiles = jnp.take(lhs, firsts[:, None] + jnp.arange(height, dtype=jnp.int32)[None], 0, mode="clip")
    sums = jnp.matmul(tiles, jnp.take(rhs, owners, 0, mode="clip"), **options)
    # A row moves down by the room that earlier groups leave in their last tiles.
    places = rows + jnp.sum(jnp.where(stops[None] <= rows[:, None], (starts - stops)[None] % height, 0), 1, jnp.int32)
    return jnp.where(rows[:, None] < bounds[-1], jnp.take(jax.lax.collapse(sums, 0, 2), places, 0, mode="clip"), 0)
