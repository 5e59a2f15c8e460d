"""Values on the host, before JAX narrows them to 32 bits, which it does without a word."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def on_host(given: Any) -> np.ndarray | None:
    """With all its bits, or None if it is JAX's or no array. Integers that no NumPy type holds stay Python's."""
    if isinstance(given, jax.Array) or hasattr(given, "__jax_array__"):
        return None
    try:
        values = np.asarray(given)
    except (TypeError, ValueError):
        return None
    if isinstance(given, list | tuple) and values.dtype == np.float64 and values.size:
        # NumPy makes floats of [-1, 2**63].
        objects = np.array(given, object)
        return objects if holds_integers(objects) else values
    return values


def host_integers(given: Any) -> np.ndarray | None:
    values = on_host(given)
    return values if values is not None and holds_integers(values) else None


def holds_integers(values: np.ndarray) -> bool:
    if values.dtype == object:
        return all(isinstance(x, numbers.Integral) for x in values.flat)
    return values.dtype.kind in "iu"


def _narrow_type(integers: np.ndarray) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(np.int64 if integers.dtype == object else integers.dtype)


def refuse_wrapping(name: str, given: Any) -> None:
    if (integers := host_integers(given)) is None:
        # Tracers may stand beside numbers in a list.
        for part in given if isinstance(given, list | tuple) and on_host(given) is None else ():
            refuse_wrapping(name, part)
    elif integers.size and integers.dtype != (dtype := _narrow_type(integers)):
        for extreme in (int(integers.min()), int(integers.max())):
            if not np.iinfo(dtype).min <= extreme <= np.iinfo(dtype).max:
                raise ValueError(f"{name} holds {extreme}, which would wrap when JAX narrows it to {dtype}.")


def saturated(given: Any) -> Any:
    """Integers too large for JAX become the nearest that it holds."""
    if (integers := host_integers(given)) is None:
        return given
    limits = np.iinfo(_narrow_type(integers))
    return np.asarray(np.clip(integers, limits.min, limits.max), limits.dtype)


def kept_apart(*given: Any) -> list[Any]:
    """Ids that are equal where these are, and negative where these are.

    Large ones give way to their ranks, which can be taken only if all are on the host.
    """
    found = [host_integers(ids) for ids in given]
    known = [ids for ids in found if ids is not None]
    if len(known) == len(given) and any(int(ids.max(initial=0)) >= 2**31 for ids in known):
        common = object if any(ids.dtype == object for ids in known) else np.uint64
        ordered = np.unique(np.concatenate([ids.astype(common).ravel() for ids in known]))
        return [np.where(ids < 0, -1, np.searchsorted(ordered, ids.astype(common))) for ids in known]
    # Padding may be clipped. Whatever else would wrap is left to be refused.
    return [
        x if ids is None or ids.max(initial=0) >= 2**31 else saturated(x) for x, ids in zip(given, found, strict=True)
    ]


def kept_finite(floats: Any, dtype: Any) -> Any:
    """Finite numbers beyond the range of `dtype` become its extremes, where a cast would make them infinite."""
    module: Any = jnp if isinstance(floats, jax.Array) else np
    most = float(np.finfo(dtype).max)
    return module.where(module.isinf(floats), floats, module.clip(floats, -most, most))
