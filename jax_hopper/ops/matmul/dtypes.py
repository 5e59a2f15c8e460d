"""The dtype of a product's result, and that in which its operands are multiplied."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_hopper.ops.quantization.quantized import Parts
from jax_hopper.spec.blocks import NARROW_TYPES
from jax_hopper.spec.matmul.params import FLOAT8_TYPES, HALF_TYPES, WRITTEN_TYPES

# XLA fails on a product of these that has a wider result.
_BYTES = {"int2": jnp.int8, "int4": jnp.int8, "uint2": jnp.uint8, "uint4": jnp.uint8}


def preferred(given: Any) -> np.dtype:
    try:
        return jax.dtypes.canonicalize_dtype(given)
    except TypeError:
        raise TypeError(f"preferred_element_type must be a dtype, got {given!r}.") from None


def typed(operands: Mapping[str, Parts]) -> dict[str, jax.Array]:
    """An array of each one's dtype. Quantised weights have that of the input, which comes first."""
    lhs, *_ = operands.values()
    return {name: (x if x.block_scales is None else lhs).values for name, x in operands.items()}


def as_in_numpy(operands: Mapping[str, jax.Array]) -> np.dtype:
    """The result's, where none is preferred."""
    if are_float8(*operands.values()):
        return jnp.dtype(jnp.bfloat16)
    lhs, *weights = operands.values()
    if lhs.dtype in HALF_TYPES and all(x.dtype in (*NARROW_TYPES, lhs.dtype) for x in weights):
        return lhs.dtype
    try:
        return jnp.result_type(*operands.values())
    except jax.dtypes.TypePromotionError as error:
        listed = ", ".join(f"{name} is {x.dtype}" for name, x in operands.items())
        raise TypeError(f"The operands have no common dtype: {listed}. {error}") from None


def as_in_lax(lhs: jax.Array, rhs: jax.Array) -> np.dtype:
    """The result's, where none is preferred. `jax.lax` takes any two types, and gives the wider in range."""
    if are_float8(lhs, rhs):
        return jnp.dtype(jnp.bfloat16)
    return jax.eval_shape(jax.lax.dot, *(jax.ShapeDtypeStruct((1,), x.dtype) for x in (lhs, rhs))).dtype


def of_sums(result: np.dtype) -> np.dtype:
    """That in which sums wait for XLA to apply their activation. Float16 may lack the range for them."""
    return result if result == jnp.bfloat16 or result.itemsize >= 4 else jnp.dtype(jnp.float32)


def are_float8(*operands: jax.Array) -> bool:
    return all(x.dtype in FLOAT8_TYPES for x in operands)


def check_fused(operands: Sequence[jax.Array], result: np.dtype) -> None:
    types = [x.dtype for x in operands]
    if not any(map(_is_float, types)) or any(jnp.issubdtype(x, jnp.complexfloating) for x in types):
        listed = " and ".join(dict.fromkeys(map(str, types)))
        raise TypeError(f"A bias, a scale or an activation needs float operands, got {listed}.")
    if not _is_float(result):
        raise TypeError(f"preferred_element_type must be a float type with a bias, scale or activation, got {result}.")


def common(operands: Sequence[jax.Array], result: np.dtype, is_fused: bool) -> np.dtype | None:
    """None leaves each in its own. JAX converts unlike operands to the result's dtype, and so does a bare product."""
    types = {x.dtype for x in operands}
    if len(types) == 1 and (only := operands[0].dtype) != result and only.name in _BYTES:
        return jnp.dtype(_BYTES[only.name])
    if len(types) == 1 or are_float8(*operands) or not any(map(_is_float, types)):
        return None
    # The same sums, from faster kernels.
    for half in HALF_TYPES if is_fused or result == jnp.float32 else ():
        if half in types and all(map(_fits_16_bits, types - {half})):
            return half
    if not is_fused:
        return result if result in WRITTEN_TYPES else None
    # An operand that the scales bring into range may lie outside float16's, so only bfloat16 is narrowed to.
    floats = {x.dtype for x in operands if _is_float(x.dtype) and not jax.typeof(x).weak_type}
    if result == jnp.bfloat16 and floats == {result}:
        return result
    return jnp.dtype(jnp.float64 if jnp.dtype(jnp.float64) in (*floats, result) else jnp.float32)


def _is_float(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def _fits_16_bits(dtype: np.dtype) -> bool:
    """Whether bfloat16 and float16 both hold its every value."""
    return dtype in NARROW_TYPES or (dtype.itemsize == 1 and not _is_float(dtype))
