"""Checks the arguments of the calls on a paged cache."""

from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_hopper.ops import checks
from jax_hopper.ops.attention import scaled
from jax_hopper.ops.attention.arguments import DTYPES, check_heads
from jax_hopper.ops.attention.scaled import Scaled
from jax_hopper.spec.matmul.params import FLOAT8_TYPES


def operand(name: str, given: Any) -> Scaled:
    own, allowed = scaled.checked(name, given), DTYPES + FLOAT8_TYPES
    if own.scale is None and own.values.dtype not in allowed:
        raise TypeError(f"{name} must be one of {', '.join(map(str, allowed))}, got {own.values.dtype}.")
    return own


def operands(given: SimpleNamespace, *axes: str) -> tuple[Scaled, Scaled, Scaled]:
    """`axes` are those of the query before its heads. The pages keep their types, since a cast would copy the cache."""
    value_pages = given.value_pages
    if (value_pages is None) == (given.value_size is None):
        raise ValueError("Give either value_pages or, for a latent cache, value_size with value_pages=None.")
    query, key = operand("query", given.query), operand("key_pages", given.key_pages)
    value = key if value_pages is None else operand("value_pages", value_pages)
    q, k, v = query.values.shape, key.values.shape, value.values.shape
    shapes = f"query {q}, key_pages {k}, value_pages {None if value_pages is None else v}"
    if len(q) != len(axes) + 2 or len(k) != 4 or k[-1] != q[-1] or v[:-1] != k[:-1] or 0 in k[:2]:
        raise ValueError(
            f"Expected query [{', '.join(axes)}, N, D], key_pages [pages, page_size, K, D] and value_pages "
            f"[pages, page_size, K, Dv] with at least one slot, got {shapes}."
        )
    check_heads(q, k, shapes)
    if value_pages is None and given.value_scale is not None:
        raise ValueError("A latent cache takes no value_scale, since key_scale serves for its values too.")
    key = with_scale("key_", given.key_scale, key)
    value = key if value_pages is None else with_scale("value_", given.value_scale, value)
    if not scaled.are_float8(query, key, value):
        query = scaled.widened(query, scaled.common_type(query, key, value))
    return query, key, value


def value_size(given: Any, key_pages: jax.Array) -> int | None:
    if given is None:
        return None
    if not 0 < (size := checks.whole_number("value_size", given)) <= key_pages.shape[-1]:
        raise ValueError(f"value_size must be from 1 to the {key_pages.shape[-1]} columns of key_pages, got {size}.")
    return size


def sequences(page_table: Any, lengths: Any, batch: int | None = None) -> tuple[jax.Array, jax.Array]:
    """The table and the lengths. `batch` is their number, if another argument has set it."""
    table = checks.positions("page_table", page_table)
    if table.ndim != 2 or batch not in (None, len(table)):
        known = "" if batch is None else f" with B = {batch}"
        raise ValueError(f"page_table must have shape [B, pages_per_sequence]{known}, got {table.shape}.")
    return table, checks.shaped("lengths", checks.positions("lengths", lengths), (len(table),), "[B]")


def with_scale(prefix: str, given: Any, pages: Scaled) -> Scaled:
    """The names of the scale and of its pages begin with `prefix`."""
    if given is None:
        return pages
    name = f"{prefix}scale"
    if pages.scale is not None:
        raise ValueError(f"{name} is for plain float8 pages, and {prefix}pages is Quantized, with scales of its own.")
    if pages.values.dtype not in FLOAT8_TYPES:
        raise ValueError(f"{name} is for float8 pages, and {prefix}pages is {pages.values.dtype}.")
    scale = checks.broadcastable(name, checks.reals(name, given).astype(jnp.float32), pages.values.shape[2:3], "[K]")
    if (known := checks.known(given)) is not None and not np.isfinite(known.astype(float)).all():
        raise ValueError(f"{name} must be finite, got {known}.")
    return pages._replace(scale=scale[None, None])
