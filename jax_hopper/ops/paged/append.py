"""The public call that writes to a paged cache."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_hopper.ops import checks
from jax_hopper.ops.paged import arguments, rows
from jax_hopper.ops.transforms.meshes import typed
from jax_hopper.spec.matmul.params import FLOAT8_TYPES


def append_pages(
    pages: ArrayLike,
    new: ArrayLike,
    page_table: ArrayLike,
    lengths: ArrayLike,
    query_lengths: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
) -> jax.Array:
    """The pool with `new` written as the last tokens of each sequence. A donated pool is updated in place.

    A token is dropped if its position is negative or past the table's end, or if its entry names no page of the pool.

    Args:
        pages: `[pages, page_size, K, D]`, in a float type that may be float8.
        new: Keys or values: `[B, T, K, D]`, or `[tokens, K, D]` with `query_lengths`.
        page_table: `[B, pages_per_sequence]` integers.
        lengths: `[B]` integers, which include the new tokens.
        query_lengths: As in `ragged_paged_attention`. A sequence with more than its length or its rows writes nothing.
        scale: For float8 pages, a scalar or `[K]`. They store `new / scale`, saturated at their largest number.
    """
    pool, tokens = arguments.pool("pages", pages), arguments.pool("new", new)
    axes = ("B", "T") if query_lengths is None else ("tokens",)
    if pool.ndim != 4 or tokens.shape[len(axes) :] != pool.shape[2:] or 0 in pool.shape[:2]:
        raise ValueError(
            f"Expected pages [pages, page_size, K, D] with at least one slot, and new [{', '.join(axes)}, K, D] "
            f"{'without' if query_lengths is None else 'with'} query_lengths, got {pool.shape} and {tokens.shape}."
        )
    table, held = arguments.sequences(page_table, lengths, len(tokens) if query_lengths is None else None)
    # Every copy of the pool takes every sequence's tokens.
    tokens = typed.shard_like(tokens, jax.P(*[None] * len(axes), *jax.typeof(pool).sharding.spec[2:]))
    table, held = typed.shard_like(table, jax.P(None, None)), typed.shard_like(held, jax.P(None))
    if query_lengths is None:
        sequence = jnp.arange(len(table), dtype=jnp.int32)[:, None]
        position = held[:, None] + jnp.arange(-tokens.shape[1], 0, dtype=jnp.int32)[None]
    else:
        layout, is_contradicted = rows.checked(query_lengths, lengths, "new", len(tokens))
        sequence = jnp.where(rows.take(is_contradicted, layout.sequence, True), -1, layout.sequence)
        position = rows.take(held - layout.counts, sequence, 0) + layout.place
    stored = _stored(tokens, pool.dtype, arguments.scale("", scale, pool))
    _refuse_unusable(checks.known(scale))
    if table.size == 0:
        return pool
    column, slot = jnp.divmod(position, pool.shape[1])
    page = table.at[sequence, column].get(mode="fill", fill_value=-1, wrap_negative_indices=False)
    # Or each thread of the scatter would compute them again, and go through every sequence to do so.
    page, slot = jax.lax.optimization_barrier((page, slot))
    # Allowing for two tokens in one slot, XLA would store each number by an atomic loop.
    return pool.at[page, slot].set(stored, unique_indices=True, mode="drop", wrap_negative_indices=False)


def _refuse_unusable(scale: np.ndarray | None) -> None:
    least, most = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)
    if scale is not None and not all(least <= abs(float(x)) <= most for x in scale.flat):
        raise ValueError(f"scale must be finite and not zero in float32, got {scale}.")


def _stored(tokens: jax.Array, dtype: jnp.dtype, scale: jax.Array | None) -> jax.Array:
    if dtype not in FLOAT8_TYPES:
        return tokens.astype(dtype)
    wide, most = tokens.astype(jnp.float32), float(jnp.finfo(dtype).max)
    if scale is not None:
        wide /= jax.lax.broadcast_to_rank(scale[..., None], wide.ndim)
    # A cast would give NaN or infinity.
    return jnp.clip(wide, -most, most).astype(dtype)
