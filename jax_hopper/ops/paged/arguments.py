"""Checks the arguments of the calls on a paged cache."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_hopper.ops import checks
from jax_hopper.ops.attention.arguments import DTYPES, check_heads
from jax_hopper.spec.matmul.params import FLOAT8_TYPES


def floats(name: str, given: Any, allowed: tuple[Any, ...] = DTYPES) -> jax.Array:
    if (array := checks.floats(name, given)).dtype not in allowed:
        raise TypeError(f"{name} must be one of {', '.join(map(str, allowed))}, got {array.dtype}.")
    return array


def pool(name: str, given: Any) -> jax.Array:
    return floats(name, given, DTYPES + FLOAT8_TYPES)


def operands(
    query: Any, key_pages: Any, value_pages: Any, value_size: Any, *axes: str
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`axes` are those of the query before its heads. The pages keep their types, since a cast would copy the cache."""
    if (value_pages is None) == (value_size is None):
        raise ValueError("Give either value_pages or, for a latent cache, value_size with value_pages=None.")
    query, key = floats("query", query), pool("key_pages", key_pages)
    value = key if value_pages is None else pool("value_pages", value_pages)
    q, k, v = query.shape, key.shape, value.shape
    shapes = f"query {q}, key_pages {k}, value_pages {None if value_pages is None else v}"
    if len(q) != len(axes) + 2 or len(k) != 4 or k[-1] != q[-1] or v[:-1] != k[:-1] or 0 in k[:2]:
        raise ValueError(
            f"Expected query [{', '.join(axes)}, N, D], key_pages [pages, page_size, K, D] and value_pages "
            f"[pages, page_size, K, Dv] with at least one slot, got {shapes}."
        )
    check_heads(q, k, shapes)
    return query.astype(jnp.result_type(*(x for x in (query, key, value) if x.dtype not in FLOAT8_TYPES))), key, value


def value_size(given: Any, key_pages: jax.Array) -> int | None:
    if given is None:
        return None
    if not 0 < (size := checks.whole_number("value_size", given)) <= key_pages.shape[-1]:
        raise ValueError(f"value_size must be from 1 to the {key_pages.shape[-1]} columns of key_pages, got {size}.")
    return size


def scales(key_scale: Any, value_scale: Any, key: jax.Array, value: jax.Array | None) -> dict[str, jax.Array | None]:
    """`value` is None for a latent cache."""
    if value is None and value_scale is not None:
        raise ValueError("A latent cache takes no value_scale, since key_scale serves for its values too.")
    own = scale("key_", key_scale, key)
    checked = {"key_scale": own, "value_scale": own if value is None else scale("value_", value_scale, value)}
    for name, given in zip(checked, map(checks.known, (key_scale, value_scale)), strict=True):
        if given is not None and not np.isfinite(given.astype(float)).all():
            raise ValueError(f"{name} must be finite, got {given}.")
    return checked


def sequences(page_table: Any, lengths: Any, batch: int | None = None) -> tuple[jax.Array, jax.Array]:
    """The table and the lengths. `batch` is their number, if another argument has set it."""
    table = checks.positions("page_table", page_table)
    if table.ndim != 2 or batch not in (None, len(table)):
        known = "" if batch is None else f" with B = {batch}"
        raise ValueError(f"page_table must have shape [B, pages_per_sequence]{known}, got {table.shape}.")
    return table, checks.shaped("lengths", checks.positions("lengths", lengths), (len(table),), "[B]")


def scale(prefix: str, given: Any, pages: jax.Array) -> jax.Array | None:
    """[1, K], or it broadcasts to that. The names of the scale and of its pages begin with `prefix`."""
    if given is None:
        return None
    name = f"{prefix}scale"
    if pages.dtype not in FLOAT8_TYPES:
        raise ValueError(f"{name} is for float8 pages, and {prefix}pages is {pages.dtype}.")
    return checks.broadcastable(name, checks.reals(name, given).astype(jnp.float32), pages.shape[2:3], "[K]")[None]
