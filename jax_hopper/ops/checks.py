"""Checks of single arguments. Each error names the argument, what was given and what is expected."""

import numbers
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_hopper.ops import narrowing

# Positions are clipped to this, so that sums of a few of them fit 32 bits.
FARTHEST = 2**29


def array(name: str, given: Any, kind: Any, expected: str) -> jax.Array:
    narrowing.refuse_wrapping(name, given)
    try:
        converted = jnp.asarray(given)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be an array of {expected}, got {type(given).__name__}.") from None
    if not any(jnp.issubdtype(converted.dtype, allowed) for allowed in (kind if isinstance(kind, tuple) else (kind,))):
        raise TypeError(f"{name} must be an array of {expected}, got dtype {converted.dtype}.")
    return converted


def floats(name: str, given: Any) -> jax.Array:
    return array(name, given, jnp.floating, "floats")


def integers(name: str, given: Any) -> jax.Array:
    """Counts or bounds. One too large for JAX is as good as the largest."""
    return array(name, narrowing.saturated(given), jnp.integer, "integers")


def ids(name: str, *given: Any) -> list[jax.Array]:
    """Integers that are only compared with each other, and with zero."""
    return [array(name, x, jnp.integer, "integers") for x in narrowing.kept_apart(*given)]


def reals(name: str, given: Any) -> jax.Array:
    """Floats as they are, and integers as floats."""
    if (whole := narrowing.host_integers(given)) is not None:
        given = whole.astype(np.float64)
    converted = array(name, given, (jnp.floating, jnp.integer), "real numbers")
    return converted if jnp.issubdtype(converted.dtype, jnp.floating) else converted.astype(float)


def logits(name: str, given: Any, dtype: np.dtype) -> jax.Array:
    """Reals for a softmax in `dtype`. A finite one stays finite, since -inf would hide its key."""
    values = narrowing.on_host(given)
    if values is not None and values.dtype == np.float64:
        return reals(name, narrowing.kept_finite(values, dtype))
    converted = reals(name, given)
    return narrowing.kept_finite(converted, dtype) if converted.dtype.itemsize > dtype.itemsize else converted


def positions(name: str, given: Any) -> jax.Array:
    """As int32. Clipping keeps the meaning of a far bound such as `iinfo.max`, where a cast would wrap."""
    converted = integers(name, given)
    limits = jnp.iinfo(converted.dtype)
    return jnp.clip(converted, max(limits.min, -FARTHEST), min(limits.max, FARTHEST)).astype(jnp.int32)


def prng_key(name: str, given: Any) -> Any:
    try:
        jax.eval_shape(jax.random.split, given)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be one PRNG key: {error}") from None
    return given


def jaxpr(name: str, function: Callable[..., Any], *examples: Any) -> tuple[Any, Any]:
    """Of a user's function, traced afresh, with the types of its results."""
    try:
        with jax.checking_leaks():
            return jax.make_jaxpr(lambda *arguments: function(*arguments), return_shape=True)(*examples)
    except Exception as error:
        # JAX gives a leak no type of its own.
        if not str(error).startswith("Leaked trace"):
            raise
        raise RuntimeError(
            f"{name} stores a value that it makes, as a Flax module does with its parameters when it is first called. "
            "That value would be a leaked tracer. Create it first, for example by calling the module once outside."
        ) from error


def near(position: int) -> int:
    return max(-FARTHEST, min(position, FARTHEST))


def shaped(name: str, given: jax.Array, shape: tuple[int, ...], meaning: str) -> jax.Array:
    if given.shape != shape:
        raise ValueError(f"{name} must have shape {meaning} = {shape}, got {given.shape}.")
    return given


def single(name: str, given: Any) -> Any:
    if given.size != 1:
        raise ValueError(f"{name} must be a single number, got shape {given.shape}.")
    return given.reshape(())


def broadcastable(name: str, given: jax.Array, shape: tuple[int, ...], meaning: str) -> jax.Array:
    """Gives it the rank of `shape`, and expands nothing."""
    padded = (1,) * (len(shape) - given.ndim) + given.shape
    if len(padded) != len(shape) or any(size not in (1, full) for size, full in zip(padded, shape, strict=True)):
        raise ValueError(f"{name} must broadcast to {meaning} = {shape}, got {given.shape}.")
    return given.reshape(padded)


def pair(name: str, given: Any, meaning: str) -> tuple[Any, Any]:
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise ValueError(f"{name} must be a pair {meaning}, got {_describe(given)}.")
    return given[0], given[1]


def is_static(given: Any) -> bool:
    """Whether it is a number whose value is known while tracing."""
    return isinstance(given, numbers.Number) or (isinstance(given, np.ndarray | np.generic) and given.ndim == 0)


def known(given: Any) -> np.ndarray | None:
    """A small array as Python's numbers, unless it is None, is traced, or spans processes."""
    for part in jax.tree.leaves(given):
        if isinstance(part, jax.core.Tracer) or (isinstance(part, jax.Array) and not part.is_fully_addressable):
            return None
    return None if given is None else np.asarray(given).astype(object)


def flag(name: str, given: Any) -> bool:
    if isinstance(given, jax.core.Tracer) or np.ndim(given) != 0 or given not in (True, False, None):
        raise TypeError(f"{name} must be True or False while tracing, got {_describe(given)}.")
    return bool(given)


def whole_number(name: str, given: Any) -> int:
    if not isinstance(given, bool | jax.core.Tracer):
        try:
            return operator.index(given)
        except TypeError:
            pass
    raise TypeError(f"{name} must be an integer known while tracing, got {_describe(given)}.")


def number(name: str, given: Any) -> float:
    concrete = is_static(given) or (isinstance(given, jax.Array) and given.ndim == 0)
    if not concrete or isinstance(given, bool | jax.core.Tracer) or np.iscomplexobj(given):
        raise TypeError(f"{name} must be a real number known while tracing, got {_describe(given)}.")
    # Kernels take it, its inverse and small multiples of both as float32.
    if not (given == 0 or 1e-30 <= abs(float(given)) <= 1e30):
        raise ValueError(f"{name} must be finite, and zero or between 1e-30 and 1e30 in size, got {given}.")
    return float(given)


def _describe(given: Any) -> str:
    if isinstance(given, jax.core.Tracer):
        return f"a traced {jax.typeof(given).str_short()}"
    return f"an array of shape {given.shape}" if getattr(given, "ndim", 0) else repr(given)
