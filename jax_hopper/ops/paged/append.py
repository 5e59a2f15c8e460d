"""The public call that writes to a paged cache."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_hopper.ops import checks
from jax_hopper.ops.attention.scaled import Scaled
from jax_hopper.ops.paged import arguments, rows
from jax_hopper.ops.quantization.quantized import Quantized
from jax_hopper.ops.transforms.meshes import typed
from jax_hopper.spec import blocks
from jax_hopper.spec.matmul.params import FLOAT8_TYPES

_LEAST, _MOST = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)


def append_pages(
    pages: ArrayLike | Quantized,
    new: ArrayLike,
    page_table: ArrayLike,
    lengths: ArrayLike,
    query_lengths: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
) -> Any:
    """The pool with `new` written as the last tokens of each sequence. A donated pool is updated in place.

    A token is dropped if its position is negative or past the table's end, or if its entry names no page of the pool.

    Args:
        pages: `[pages, page_size, K, D]`, in a float type that may be float8, or `Quantized` to 8 bits. With scales of
            `[pages, page_size, K, 1]`, each new token is quantised. Scales for the whole pool or each head stay fixed.
        new: Keys or values: `[B, T, K, D]`, or `[tokens, K, D]` with `query_lengths`.
        page_table: `[B, pages_per_sequence]` integers.
        lengths: `[B]` integers, which include the new tokens.
        query_lengths: As in `ragged_paged_attention`. A sequence with more than its length or its rows writes nothing.
        scale: For plain float8 pages, a scalar or `[K]`. They store `new / scale`, saturated at their largest number.
    """
    if isinstance(new, Quantized):
        raise TypeError("new must be an array of floats, got a Quantized. A Quantized pool quantises it.")
    own, tokens = arguments.operand("pages", pages), arguments.operand("new", new).values
    pool = own.values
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
    _refuse_unusable("scale", scale)
    stored, scales = _stored(tokens, arguments.with_scale("", scale, own), pages)
    if table.size == 0:
        return pages if isinstance(pages, Quantized) else pool
    column, slot = jnp.divmod(position, pool.shape[1])
    page = table.at[sequence, column].get(mode="fill", fill_value=-1, wrap_negative_indices=False)
    # Or each thread of the scatter would compute them again, and go through every sequence to do so.
    page, slot = jax.lax.optimization_barrier((page, slot))

    def written(old: ArrayLike, rows: jax.Array) -> jax.Array:
        old = jnp.asarray(old)
        rows = typed.shard_like(rows, jax.P(*[None] * len(axes), *(sharding := jax.typeof(old).sharding).spec[2:]))
        options: Any = {"out_sharding": sharding if sharding.mesh.explicit_axes else None}
        # Allowing for two tokens in one slot, XLA would store each number by an atomic loop.
        return old.at[page, slot].set(rows, unique_indices=True, mode="drop", wrap_negative_indices=False, **options)

    if not isinstance(pages, Quantized):
        return written(pool, stored)
    scales = _fixed(pages.scales) if scales is None else written(pages.scales, scales)
    return dataclasses.replace(pages, values=written(pool, stored), scales=scales)


def _refuse_unusable(name: str, given: Any) -> None:
    if (known := checks.known(given)) is not None and not all(_LEAST < abs(float(x)) <= _MOST for x in known.flat):
        raise ValueError(f"{name} must be finite and not zero in float32, got {known.squeeze()}.")


def _fixed(scales: Any) -> Any:
    """Those that a pool's tokens share. A traced zero becomes NaN, or every token would silently read as zeros."""
    _refuse_unusable("Scales that the tokens of pages share", scales)
    if not isinstance(scales, jax.core.Tracer) or not jnp.issubdtype(scales.dtype, jnp.floating):
        return scales
    return jnp.where(jnp.abs(scales.astype(jnp.float32)) > _LEAST, scales, jnp.nan)


def _stored(tokens: jax.Array, pool: Scaled, given: Any) -> Scaled:
    """With scales, [..., K, 1], if the pool has them for each token. It was `given` so."""
    dtype, by_token = pool.values.dtype, (*pool.values.shape[:3], 1)
    if not pool.is_narrow:
        return Scaled(tokens.astype(dtype))
    if isinstance(given, Quantized) and jnp.shape(given.scales) == by_token:
        if given.scales.dtype not in (jnp.float32, jnp.bfloat16):
            raise TypeError(f"The scales of each token must be float32 or bfloat16, got {given.scales.dtype}.")
        block = (*[1] * (tokens.ndim - 1), tokens.shape[-1])
        rounded = functools.partial(blocks.quantized, block, dtype, scale_type=given.scales.dtype)
        return Scaled(*blocks.keeping_sharding(rounded, tokens)[:2])
    wide = tokens.astype(jnp.float32)
    if pool.scale is not None:
        if pool.scale.shape[:2] != (1, 1):
            raise ValueError(
                f"To be written token by token, pages of shape {pool.values.shape} need scales of shape {by_token}, "
                f"or fixed ones for each head or for the whole pool, got {jnp.shape(given.scales)}."
            )
        wide /= jax.lax.broadcast_to_rank(pool.scale[0, 0, :, None].astype(jnp.float32), wide.ndim)
    is_float = dtype in FLOAT8_TYPES
    most = float((jnp.finfo if is_float else jnp.iinfo)(dtype).max)
    # A cast would give NaN or infinity.
    return Scaled(jnp.clip(wide if is_float else jnp.round(wide), -most, most).astype(dtype))
