"""Products in plain JAX."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_hopper.spec.matmul import float8
from jax_hopper.spec.matmul.params import FLOAT8_TYPES, HALF_TYPES, Activation, Inputs, MatmulSpec, finish, group_bounds
from jax_hopper.spec.matmul.unfused import unfused
from jax_hopper.spec.precision import Settled, is_algorithm

_RAGGED_K = jax.lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), (0,), ())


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
        # JAX maps a ragged product only over all of its operands at once, and along one axis.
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
    if spec.ragged == "rows":
        return jax.lax.ragged_dot(lhs[0], rhs, sizes, **options)[None]
    return jax.lax.ragged_dot_general(lhs[0].T, rhs[0], sizes, _RAGGED_K, **options)
