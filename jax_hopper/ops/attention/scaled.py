"""Queries, keys and values of 8 bits, with a scale for each tensor, head, or token and head."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_hopper.ops import checks
from jax_hopper.ops.quantization.constant import constant, constant_parts
from jax_hopper.ops.quantization.quantized import Quantized
from jax_hopper.spec import blocks
from jax_hopper.spec.attention.params import true_values
from jax_hopper.spec.matmul.params import FLOAT8_TYPES

_BYTE_TYPES = (*FLOAT8_TYPES, jnp.dtype(jnp.int8))
_SCALE_TYPES = (jnp.float32, jnp.bfloat16, jnp.float16)


class Scaled(NamedTuple):
    values: jax.Array
    scale: jax.Array | None = None  # It broadcasts to the values without their last axis.

    @property
    def is_narrow(self) -> bool:
        return self.values.dtype in _BYTE_TYPES


def checked(name: str, given: Any) -> Scaled:
    if not isinstance(given, Quantized):
        if getattr(given, "dtype", None) == jnp.int8:
            raise TypeError(
                f"{name} is a plain int8 array. Give it its scales, as jax_hopper.Quantized(values, scales)."
            )
        plain = Scaled(checks.floats(name, given))
        return Scaled(constant(name, plain.values)) if plain.is_narrow else plain
    values, scales, zero_points = constant_parts(name, given)
    if values.dtype not in _BYTE_TYPES or zero_points is not None:
        raise TypeError(
            f"If Quantized, {name} must be one of {', '.join(map(str, _BYTE_TYPES))}, with no zero points, got "
            f"{values.dtype}{' with zero points' * (zero_points is not None)}."
        )
    assert scales is not None
    if scales.shape[-1:] != (1,):
        raise ValueError(
            f"If Quantized, {name} must have one scale for all of a head's columns, got scales of shape "
            f"{jnp.shape(given.scales)} for values of shape {values.shape}."
        )
    scales = blocks.keeping_sharding(lambda x: blocks.for_matrices(x, values.shape, ()), scales)
    return Scaled(values, scales[..., 0].astype(scales.dtype if scales.dtype in _SCALE_TYPES else jnp.float32))


def common_type(*operands: Scaled) -> Any:
    wide = [x.values for x in operands if not x.is_narrow]
    return jnp.result_type(*wide) if wide else jnp.dtype(jnp.bfloat16)


def are_float8(*operands: Scaled) -> bool:
    """Whether float8 tensor cores can take them as they are."""
    return all(x.values.dtype == jnp.float8_e4m3fn for x in operands)


def widened(operand: Scaled, dtype: Any) -> Scaled:
    return Scaled(true_values(*operand, dtype))


def fields(**operands: Scaled) -> dict[str, Any]:
    """Of `Inputs`."""
    return {field: x for name, own in operands.items() for field, x in zip((name, f"{name}_scale"), own, strict=True)}
