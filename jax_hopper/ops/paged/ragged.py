"""Attention for sequences with unequal numbers of queries, as two batches.

One has each sequence that is decoding a single token. The other has the rest in chunks of equal size, and each chunk
stands as a sequence of its own. So a kernel's tiles are partly empty only at the end of a sequence.
"""

from types import SimpleNamespace

import jax
import jax.numpy as jnp

from jax_hopper.ops.attention.scaled import Scaled
from jax_hopper.ops.paged import batch
from jax_hopper.ops.paged.batch import Batch, where
from jax_hopper.ops.paged.rows import Rows, take
from jax_hopper.spec.attention import pages

_FUNCTION = "ragged_paged_attention"
_TILE_ROWS, _SMALLEST_CHUNK = 128, 32
_FOR_NO_KEYS = {"output": 0.0, "residual": -jnp.inf}


def attend(
    given: SimpleNamespace, whole: Batch, rows: Rows, is_broken: jax.Array, with_residual: bool
) -> dict[str, jax.Array]:
    """The queries of `whole` are [tokens, N, D]. A sequence that `is_broken`, or that lacks a page, gives NaN."""
    counts, size = jnp.where(is_broken, 0, rows.counts), _chunk_size(whole, given.value_pages is None)
    steps = batch.checked(_FUNCTION, given, _steps(whole, rows, counts == 1))
    is_broken |= pages.lacks_a_page(*steps)
    results = batch.attend(*steps, with_residual, is_broken)
    outputs = {name: _rows(name, results, rows.sequence) for name in results}
    if most_prefills := min(len(counts), len(whole.query.values) // 2):
        most_chunks = (len(whole.query.values) + most_prefills * (size - 1)) // size
        chunks = Rows.of(jnp.where(counts > 1, -(-counts // size), 0), most_chunks)
        prefill = batch.checked(_FUNCTION, given, _chunks(whole, rows, chunks, size))
        is_broken = is_broken.at[chunks.sequence].max(pages.lacks_a_page(*prefill), mode="drop")
        results = batch.attend(*prefill, with_residual, take(is_broken, chunks.sequence, False))
        is_chunked = take(counts > 1, rows.sequence, False)
        places = jnp.where(is_chunked, take(chunks.starts, rows.sequence, 0) * size + rows.place, -1)
        outputs = {name: where(is_chunked, _rows(name, results, places), x) for name, x in outputs.items()}
    return {name: where(take(is_broken, rows.sequence, False), jnp.nan, x) for name, x in outputs.items()}


def _rows(name: str, outputs: dict[str, jax.Array], places: jax.Array) -> jax.Array:
    return take(jax.lax.collapse(outputs[name], 0, 2), places, _FOR_NO_KEYS[name])


def _chunk_size(whole: Batch, is_latent: bool) -> int:
    """Enough to fill a tile. The heads of a GQA group share one, unless the call has a function."""
    (tokens, heads, _), key_heads = whole.query.values.shape, whole.key_pages.values.shape[2]
    group = 1 if whole.score_mod or whole.mask_mod or not heads else heads // key_heads
    # A smaller chunk would take the decode kernel. The latent kernel takes any, and computes each one's empty rows.
    smallest = 1 if is_latent else _SMALLEST_CHUNK
    return min(tokens, max(smallest, _TILE_ROWS >> (group - 1).bit_length()))


def _queries(whole: Batch, places: jax.Array) -> Scaled:
    values, scale = whole.query
    if scale is not None:
        scale = scale[None] if len(scale) == 1 else take(scale, places, 1)
    return Scaled(take(values, places, 0), scale)


def _steps(whole: Batch, rows: Rows, is_decoding: jax.Array) -> Batch:
    query = _queries(whole, jnp.where(is_decoding, rows.starts, -1)[:, None])
    lengths = jnp.where(is_decoding, whole.lengths, 0)
    return whole._replace(query=query, lengths=lengths, query_offset=lengths - 1)


def _chunks(whole: Batch, rows: Rows, chunks: Rows, size: int) -> Batch:
    def own(array: jax.Array) -> jax.Array:
        return take(array, chunks.sequence, 0)

    before, within = chunks.place * size, jnp.arange(size, dtype=jnp.int32)[None]
    counts, lengths = jnp.clip(own(rows.counts) - before, 0, size), own(whole.lengths)
    places = jnp.where(within < counts[:, None], (own(rows.starts) + before)[:, None] + within, -1)
    return _with_functions(whole, own(jnp.arange(len(rows.counts), dtype=jnp.int32)), lengths)._replace(
        query=_queries(whole, places),
        page_table=own(whole.page_table),
        lengths=lengths,
        query_offset=own(whole.query_offset) + before,
        ragged_query=whole.query.values[None],
        ragged_rows=places,
    )


def _with_functions(whole: Batch, sequences: jax.Array, lengths: jax.Array) -> Batch:
    """Those that take the index of a chunk in place of that of its sequence."""
    if (score_mod := whole.score_mod) is not None:
        whole = whole._replace(score_mod=lambda score, b, h, q, k: score_mod(score, sequences[b], h, q, k))
    if (mask_mod := whole.mask_mod) is not None:
        # A row past the sequence's end must not make a page count as seen.
        whole = whole._replace(mask_mod=lambda b, h, q, k: mask_mod(sequences[b], h, q, k) & (q < lengths[b]))
    return whole
