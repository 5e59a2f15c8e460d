"""Dense masks. One with a negative entry was meant to be added to the scores, and would show what it should hide."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_hopper.ops import checks, narrowing

_REAL = jnp.integer, jnp.floating


def checked(given: Any) -> jax.Array:
    """A traced mask keeps its sign, for the implementations to answer with NaN."""
    # A variable of nnx wraps its array.
    given = given.__jax_array__() if getattr(given, "__jax_array__", None) else given
    values, is_sound = narrowing.on_host(given), True
    if values is not None and (narrowing.holds_integers(values) or any(jnp.issubdtype(values.dtype, x) for x in _REAL)):
        # As bools, since narrowing could turn an entry to zero.
        given, is_sound = values != 0, bool(np.all(values >= 0))
    mask = checks.array("mask", given, (jnp.bool_, *_REAL), "bools or numbers")
    if isinstance(given, jax.Array) and not isinstance(given, jax.core.Tracer) and given.dtype != bool:
        # A new thread is inside no trace and no mesh. `ensure_compile_time_eval` fails within `shard_map`.
        with ThreadPoolExecutor(1) as thread:
            is_sound = thread.submit(_is_sound_on_device, given).result()
    if not is_sound:
        raise ValueError(
            'mask must not be negative or NaN, since any non-zero entry means "attend". Pass an additive mask, such as '
            "one of 0 and -inf, as bias."
        )
    return jax.lax.stop_gradient(mask)


def _is_sound_on_device(mask: jax.Array) -> bool:
    with jax.enable_x64(mask.dtype.itemsize == 8):
        return bool(_none_negative(mask))


@jax.jit
def _none_negative(mask: jax.Array) -> jax.Array:
    return jnp.all(mask >= 0)


def both(first: Any, second: Any) -> jax.Array:
    """Shows what both show, and is negative where either is negative or NaN."""
    left, right = jnp.broadcast_arrays(checked(first), checked(second))
    return left & right if left.dtype == right.dtype == bool else jnp.minimum(_sign(left), _sign(right))


def _sign(mask: jax.Array) -> jax.Array:
    shown = mask.astype(bool).astype(jnp.int8)
    return shown if mask.dtype == bool else jnp.where(mask >= 0, shown, -1)
