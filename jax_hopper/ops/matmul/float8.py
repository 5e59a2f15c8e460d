"""The public calls that quantise their operands to float8, and those of their gradients."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_hopper.ops import checks, dispatch
from jax_hopper.ops.matmul import api, dtypes, layers
from jax_hopper.spec import interception
from jax_hopper.spec.matmul.params import HALF_TYPES, WRITTEN_TYPES, Inputs
from jax_hopper.spec.precision import is_algorithm, settled


def dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: jax.lax.DotDimensionNumbers,
    precision: jax.lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
    reduction_order: None = None,
    implementation: str | None = None,
) -> jax.Array:
    """`jax_hopper.dot_general` in `float8_e4m3fn`, for the product and for both of its gradients.

    `lhs` and cotangents get a scale for each 128 terms of a sum. `rhs` is taken for the weights, and gets one for each
    block of 128 by 128. Both are bfloat16 or float16.
    """
    inputs, dtype = _checked("dot_general", lhs, rhs, precision, preferred_element_type, reduction_order)
    options = jax.lax.Precision.DEFAULT, out_sharding, dispatch.request("float8.dot_general", implementation)
    return api.general_product(inputs, dimension_numbers, dtype, options, in_float8=True)


def ragged_dot(
    lhs: ArrayLike,
    rhs: ArrayLike,
    group_sizes: ArrayLike,
    precision: jax.lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: None = None,
    out_sharding: Any = None,
    *,
    transpose_rhs: bool = False,
    reduction_order: None = None,
    implementation: str | None = None,
) -> jax.Array:
    """`jax_hopper.ragged_dot` in float8, as in `float8.dot_general`. No block spans two groups."""
    api.refuse_offset(group_offset)
    inputs, dtype = _checked("ragged_dot", lhs, rhs, precision, preferred_element_type, reduction_order)
    options = jax.lax.Precision.DEFAULT, out_sharding, dispatch.request("float8.ragged_dot", implementation)
    transposed = checks.flag("transpose_rhs", transpose_rhs)
    return api.ragged_product(inputs, group_sizes, transposed, dtype, options, in_float8=True)


def operand(name: str, given: Any) -> jax.Array:
    if (array := layers.operand(name, given)).dtype not in HALF_TYPES:
        raise TypeError(f"For products in float8, {name} must be bfloat16 or float16, got {array.dtype}.")
    return array


def _checked(op: str, lhs: Any, rhs: Any, precision: Any, preferred: Any, reduction_order: Any) -> tuple[Inputs, Any]:
    interception.refuse_rule(f"float8.{op}", f"quantises for itself. Use jax_hopper.{op}", op)
    lhs, rhs = operand("lhs", lhs), operand("rhs", rhs)
    if lhs.dtype != rhs.dtype:
        raise TypeError(f"lhs and rhs must have one dtype, got {lhs.dtype} and {rhs.dtype}.")
    if reduction_order is not None or (
        precision is not None and is_algorithm(settled(precision, jnp.dtype(jnp.float32)))
    ):
        raise ValueError("A product in float8 takes no dot algorithm and no reduction_order.")
    if (dtype := lhs.dtype if preferred is None else dtypes.preferred(preferred)) not in WRITTEN_TYPES:
        raise TypeError(f"preferred_element_type must be bfloat16, float16 or float32, got {dtype}.")
    return Inputs(lhs, rhs), dtype
