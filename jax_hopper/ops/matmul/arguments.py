"""Checks of the products' arguments. Each error names the argument, what was given and what is expected."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_hopper.ops import checks
from jax_hopper.ops.quantization.constant import constant, constant_parts
from jax_hopper.ops.quantization.quantized import Parts, Quantized
from jax_hopper.spec.blocks import NARROW_TYPES, dequantized
from jax_hopper.spec.matmul.params import FLOAT8_TYPES, WRITTEN_TYPES, Inputs


def operand(name: str, given: Any) -> Parts:
    if isinstance(given, Quantized):
        return constant_parts(name, given)
    array = checks.array(name, given, (jnp.number, jnp.bool_), "numbers")
    return Parts(constant(name, array) if array.dtype in NARROW_TYPES else array)


def operands(**given: Any) -> dict[str, Parts]:
    """The input, and then the weights. Beside blocks, a narrow input stays so only if float8 tensor cores take all."""
    (first, lhs), *weights = (parts := {name: operand(name, x) for name, x in given.items()}).items()
    quantized = [name for name, x in parts.items() if x.block_scales is not None]
    if not quantized or all(x.values.dtype in FLOAT8_TYPES and x.zero_points is None for x in parts.values()):
        return parts
    if first in quantized or lhs.values.dtype in FLOAT8_TYPES:
        wide = (x.values.dtype for _, x in weights if x.values.dtype in (*WRITTEN_TYPES, jnp.float64))
        return parts | {first: Parts(dequantized(*lhs, next(wide, jnp.bfloat16)))}
    if lhs.values.dtype.itemsize < 2 or not jnp.issubdtype(lhs.values.dtype, jnp.floating):
        raise TypeError(f"{quantized[0]} is Quantized, so {first} must be floats or Quantized, got {lhs.values.dtype}.")
    return parts


def inputs_of(lhs: Parts, rhs: Parts, **others: Any) -> Inputs:
    inputs = Inputs(lhs.values, rhs.values, **others)
    return inputs._replace(
        block_scales=rhs.block_scales, zero_points=rhs.zero_points, lhs_block_scales=lhs.block_scales
    )


def product_shape(names: tuple[str, str, str], lhs: tuple[int, ...], rhs: tuple[int, ...], transposed: bool) -> Any:
    """The batch, rows and columns of `jnp.matmul`, each a tuple. A vector has no rows or no columns."""
    for name, shape in zip(names, (lhs, rhs), strict=False):
        if not shape:
            raise ValueError(f"{name} must have at least one axis, got a scalar.")
    if transposed and len(rhs) == 1:
        raise ValueError(f"{names[2]} needs {names[1]} to be [..., N, K], got {rhs}.")
    k, *columns = rhs[-2:][:: -1 if transposed else 1]
    if k != lhs[-1]:
        form = "[..., N, K]" if transposed else "[..., K, N]"
        raise ValueError(
            f"{names[1]} must be {form} with K = {lhs[-1]}, as {names[0]} is {lhs} "
            f"and {names[2]} is {transposed}, got {rhs}."
        )
    try:
        return jnp.broadcast_shapes(lhs[:-2], rhs[:-2]), lhs[-2:-1], tuple(columns)
    except ValueError:
        raise ValueError(f"The batch axes of {names[0]} {lhs} and {names[1]} {rhs} must broadcast.") from None


def term(name: str, given: Any, shape: tuple[int, ...], meaning: str) -> jax.Array:
    return checks.broadcastable(name, checks.reals(name, given), shape, meaning)


def group_sizes(given: Any, lhs: jax.Array, rhs: jax.Array, transposed: bool) -> jax.Array:
    if lhs.ndim != 2:
        raise ValueError(f"lhs must be [M, K], got {lhs.shape}.")
    if rhs.ndim != 3 or rhs.shape[2 if transposed else 1] != lhs.shape[1]:
        form = "[G, N, K]" if transposed else "[G, K, N]"
        raise ValueError(
            f"rhs must be {form} with K = {lhs.shape[1]}, as lhs is {lhs.shape} "
            f"and transpose_rhs is {transposed}, got {rhs.shape}."
        )
    if not rhs.shape[0]:
        raise ValueError(f"rhs must have at least one group, got {rhs.shape}.")
    sizes = checks.shaped("group_sizes", checks.integers("group_sizes", given), rhs.shape[:1], "[G]")
    # Clipped in their own type, where a cast would wrap.
    return jnp.clip(sizes, 0, min(lhs.shape[0], jnp.iinfo(sizes.dtype).max)).astype(jnp.int32)


def dimension_numbers(given: Any, lhs: tuple[int, ...], rhs: tuple[int, ...]) -> tuple[Any, ...]:
    """Names for the axes of `lhs`, of `rhs` and of the result, and the result's shape."""
    form = "((lhs_contracting, rhs_contracting), (lhs_batch, rhs_batch))"
    try:
        (lhs_k, rhs_k), (lhs_batch, rhs_batch) = (
            [[operator.index(axis) for axis in np.atleast_1d(side)] for side in pair] for pair in given
        )
    except (TypeError, ValueError):
        raise TypeError(f"dimension_numbers must be {form} of integers, got {given!r}.") from None
    lhs_axes, rhs_axes = lhs_batch + lhs_k, rhs_batch + rhs_k
    for name, axes, shape in (("lhs", lhs_axes, lhs), ("rhs", rhs_axes, rhs)):
        if len({*axes} & {*range(len(shape))}) != len(axes):
            raise TypeError(f"dimension_numbers must name distinct axes of {name} {shape}, from 0 up, got {given!r}.")
    if len(lhs_batch) != len(rhs_batch) or [lhs[axis] for axis in lhs_axes] != [rhs[axis] for axis in rhs_axes]:
        raise TypeError(f"dimension_numbers must pair axes of equal size, got {given!r} for lhs {lhs} and rhs {rhs}.")
    lhs_names = tuple(f"lhs{axis}" for axis in range(len(lhs)))
    rhs_names = tuple(lhs_names[lhs_axes[rhs_axes.index(i)]] if i in rhs_axes else f"rhs{i}" for i in range(len(rhs)))
    kept = {lhs_names[axis]: lhs[axis] for axis in lhs_batch}
    kept |= {lhs_names[axis]: size for axis, size in enumerate(lhs) if axis not in lhs_axes}
    kept |= {rhs_names[axis]: size for axis, size in enumerate(rhs) if axis not in rhs_axes}
    return lhs_names, rhs_names, tuple(kept), tuple(kept.values())
