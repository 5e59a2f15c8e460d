"""Arrays that have one entry for each block of another's values, as scales and zero points do.

Such an array has the rank of the values, and each of its sizes divides theirs.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

NARROW_TYPES = tuple(map(jnp.dtype, ("float8_e4m3fn", "float8_e5m2", "int8", "int4", "uint4", "float4_e2m1fn")))

type _ScaleOf = Callable[[jax.Array], jax.Array]  # From the largest magnitude of a block.


def keeping_sharding(function: Callable[..., Any], array: jax.Array, *others: Any) -> Any:
    """Calls it with the arrays. Each result is sharded as the first is, along those axes that the shards divide.

    On an Explicit mesh, JAX would refuse to cut an axis into blocks that the shards cut across.
    """
    shardings = [jax.typeof(x).sharding for x in jax.tree.leaves((array, others))]
    if not (sharded := [x for x in shardings if any(x.spec)]):
        return function(array, *others)
    mesh, spec = sharded[0].mesh, shardings[0].spec

    def of(result: Any) -> jax.NamedSharding:
        counts = (math.prod(mesh.shape[name] for name in jax.tree.leaves(names)) for names in spec)
        kept = (None if size % count else names for size, count, names in zip(result.shape, counts, spec, strict=True))
        return jax.NamedSharding(mesh, jax.P(*kept))

    types = jax.eval_shape(function, *jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (array, *others)))
    return jax.sharding.auto_axes(function, out_sharding=jax.tree.map(of, types))(array, *others)


def dequantized(values: jax.Array, scales: jax.Array | None, zero_points: jax.Array | None, dtype: Any) -> jax.Array:
    def true_values(values: jax.Array, scales: jax.Array | None, zero_points: jax.Array | None) -> jax.Array:
        wide = values.astype(jnp.float64 if jnp.dtype(dtype) == jnp.float64 else jnp.float32)
        return _by_block(jnp.multiply, _by_block(jnp.subtract, wide, zero_points), scales).astype(dtype)

    return keeping_sharding(true_values, values, scales, zero_points)


def _by_block(function: Callable[..., jax.Array], values: jax.Array, entries: jax.Array | None) -> jax.Array:
    """`function` of each value and its block's entry. An axis that `vmap` has added may be the entries' alone."""
    if entries is None or not values.size:
        return values
    cut = [axis for axis, count in enumerate(entries.shape) if 1 < count < values.shape[axis]]
    for axis in reversed(cut):
        values = values.reshape(*values.shape[:axis], entries.shape[axis], -1, *values.shape[axis + 1 :])
        entries = jnp.expand_dims(entries, axis + 1)
    result = function(values, entries.astype(values.dtype))
    for axis in cut:
        result = jax.lax.collapse(result, axis, axis + 2)
    return result


def quantized(
    block: tuple[int, ...], dtype: Any, x: jax.Array, scale_type: Any = None, scale_of: _ScaleOf | None = None
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """The values, the scales and any zero points. Blocks at an edge may be partial."""
    blocked, inner = _in_blocks(x.astype(jnp.float32), block), tuple(range(1, 2 * x.ndim, 2))
    is_float = jnp.issubdtype(dtype, jnp.floating)
    most = float((jnp.finfo if is_float else jnp.iinfo)(dtype).max)
    if dtype == jnp.uint4:
        low = blocked.min(inner, keepdims=True, initial=0)
        least, step = 0.0, blocked.max(inner, keepdims=True, initial=0) / most - low / most
    else:
        largest = jnp.abs(blocked).max(inner, keepdims=True, initial=0)
        least, step = -most, scale_of(largest) if scale_of else largest / most
    # Scales of the inputs' own dtype take the kernel one instruction. Float16 would lack the range for them.
    stored = jnp.finfo(scale_type or (jnp.bfloat16 if x.dtype == jnp.bfloat16 and not is_float else jnp.float32))
    # XLA may skip the rounding of a cast.
    step = jax.lax.reduce_precision(jnp.maximum(step, float(stored.tiny)), stored.nexp, stored.nmant)
    step = jnp.where(jnp.isfinite(step), step, jnp.nan)
    values, zero_points = blocked / step if is_float else jnp.round(blocked / step), None
    if dtype == jnp.uint4:
        # Rounding outwards must not leave the range of the inputs' dtype.
        zero, farthest = jnp.round(-low / step), jnp.floor(float(jnp.finfo(x.dtype).max) / step)
        values, zero_points = jnp.clip(values, -farthest, farthest) + zero, zero.squeeze(inner).astype(dtype)
    # A cast to a narrow float would pass a cotangent on, rounded to that float.
    values = jax.lax.stop_gradient(jnp.clip(values, least, most)).astype(dtype)
    # XLA may drop such a cast if it is widened again in the same program.
    values = jax.lax.optimization_barrier(values)
    for axis in range(x.ndim):
        values = jax.lax.collapse(values, axis, axis + 2)
    return jax.lax.slice(values, (0,) * x.ndim, x.shape), step.squeeze(inner).astype(stored.dtype), zero_points


def _in_blocks(x: jax.Array, block: tuple[int, ...]) -> jax.Array:
    """Each axis becomes two: which block, and where in it. Partial blocks are filled with zeros."""
    block = tuple(max(min(own, size), 1) for size, own in zip(x.shape, block, strict=True))
    if any(missing := [-size % own for size, own in zip(x.shape, block, strict=True)]):
        x = jnp.pad(x, [(0, count) for count in missing])
    for axis, own in reversed([*enumerate(block)]):
        x = x.reshape(*x.shape[:axis], x.shape[axis] // own, own, *x.shape[axis + 1 :])
    return x


def cut_evenly(axis: int, size: int, block: int, entries: jax.Array) -> jax.Array:
    """From entries whose last block is partial, those of smaller blocks that divide the axis."""
    return jnp.take(entries, jnp.arange(0, size, math.gcd(size, block), dtype=jnp.int32) // block, axis, mode="clip")


def with_axes_of(values: jax.Array, entries: Iterable[jax.Array], rank: int) -> jax.Array:
    """Broadcast along those of the leading axes that `vmap` has given to their entries alone."""
    leading = jnp.broadcast_shapes(*(x.shape[:rank] for x in (values, *entries)))
    return jnp.broadcast_to(values, leading + values.shape[rank:])


def for_matrices(entries: jax.Array, shape: Sequence[int], sides: Sequence[Sequence[int]]) -> jax.Array:
    """Repeats entries, so that each block lies in one matrix or in all, and stays whole as each side's axes merge."""
    inner = {axis for side in sides for axis in side}
    axes = [axis for axis, count in enumerate(entries.shape) if axis not in inner and count > 1]
    for side in sides:
        axes += side[: max((at for at, axis in enumerate(side) if entries.shape[axis] > 1), default=0)]
    for axis in axes:
        if entries.shape[axis] != shape[axis]:
            entries = jnp.repeat(entries, shape[axis] // entries.shape[axis], axis)
    return entries
