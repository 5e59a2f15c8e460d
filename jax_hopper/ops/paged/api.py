"""The public calls that attend over a paged cache."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from jax.typing import ArrayLike

from jax_hopper.ops import checks
from jax_hopper.ops.attention import returns
from jax_hopper.ops.paged import arguments, batch, ragged, rows
from jax_hopper.ops.quantization.quantized import Quantized
from jax_hopper.spec.attention import pages


def paged_attention(
    query: ArrayLike | Quantized,
    key_pages: ArrayLike | Quantized,
    value_pages: ArrayLike | Quantized | None,
    page_table: ArrayLike,
    lengths: ArrayLike,
    *,
    value_size: int | None = None,
    scale: ArrayLike | None = None,
    is_causal: bool = True,
    local_window_size: ArrayLike | tuple[ArrayLike | None, ArrayLike | None] | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    key_scale: ArrayLike | None = None,
    value_scale: ArrayLike | None = None,
    score_mod: Callable[..., ArrayLike] | None = None,
    mask_mod: Callable[..., ArrayLike] | None = None,
    batch_invariant: bool = False,
    return_residual: bool = False,
    implementation: str | None = None,
) -> Any:
    """Attention of each sequence's last `T` tokens over its paged cache, which already holds them.

    Slots past a length may hold anything, NaN included. So may pages and table entries that lie before the window, or
    that `mask_mod` hides. A sequence with a live entry that names no page, or with a length beyond its table, gives
    NaN. Only `implementation="xla"` has gradients.

    Args:
        query: `[B, T, N, D]`. Query `i` is token `lengths[b] - T + i`. A causal one gives zeros if that is negative.
        key_pages: `[pages, page_size, K, D]`, in a float type that may be float8, or `Quantized` to 8 bits.
        value_pages: `[pages, page_size, K, Dv]`, or None for a latent cache.
        page_table: `[B, pages_per_sequence]` integers: the page of each stretch of `page_size` tokens.
        lengths: `[B]` integers.
        value_size: For a latent cache, `Dv`. The values are the first so many columns of the keys.
        is_causal: If False, each query sees all of its sequence, wherever the query stands.
        key_scale: For plain float8 pages, a scalar or `[K]`. A key is its stored value times this.
        value_scale: Likewise, for values. A latent cache has only `key_scale`, which serves for both.
        batch_invariant: Whether a query's results are the same bit for bit whatever else is in the batch, and however
            its sequence was cut into calls. It needs a GPU.

    The other arguments, the results and the errors are those of `attention`.
    """
    given, with_residual = SimpleNamespace(**locals()), checks.flag("return_residual", return_residual)
    operands = arguments.operands(given, "B", "T")
    count, queries = operands[0].values.shape[:2]
    table, held = arguments.sequences(page_table, lengths, count)
    whole = batch.Batch(*operands, table, held, held - queries, score_mod, mask_mod)
    options, inputs = batch.checked("paged_attention", given, whole)
    outputs = batch.attend(options, inputs, with_residual, pages.lacks_a_page(options, inputs))
    return returns.returned(outputs, with_residual)


def ragged_paged_attention(
    query: ArrayLike | Quantized,
    key_pages: ArrayLike | Quantized,
    value_pages: ArrayLike | Quantized | None,
    page_table: ArrayLike,
    lengths: ArrayLike,
    query_lengths: ArrayLike,
    *,
    value_size: int | None = None,
    scale: ArrayLike | None = None,
    is_causal: bool = True,
    local_window_size: ArrayLike | tuple[ArrayLike | None, ArrayLike | None] | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    key_scale: ArrayLike | None = None,
    value_scale: ArrayLike | None = None,
    score_mod: Callable[..., ArrayLike] | None = None,
    mask_mod: Callable[..., ArrayLike] | None = None,
    batch_invariant: bool = False,
    return_residual: bool = False,
    implementation: str | None = None,
) -> Any:
    """`paged_attention` for prefill chunks and decoding steps together. A change of lengths compiles nothing.

    Args:
        query: `[tokens, N, D]`, one sequence after another. Rows past the last may hold anything, and give zeros.
        query_lengths: `[B]` integers. Sequence `b` has so many rows, perhaps none, which are its last tokens.

    The other arguments are those of `paged_attention`.

    Returns:
        The output, `[tokens, N, Dv]`, or a tuple of it and the residual, `[tokens, N]`.

    Raises:
        ValueError: If `query_lengths` is negative, exceeds `lengths`, or adds up to more than `tokens`. Where these are
            traced, a negative one counts as 0, and the rows of a sequence with too many are NaN.
    """
    given, with_residual = SimpleNamespace(**locals()), checks.flag("return_residual", return_residual)
    operands = arguments.operands(given, "tokens")
    table, held = arguments.sequences(page_table, lengths)
    rows.refuse_sharded(query=operands[0].values, page_table=table)
    layout, is_contradicted = rows.checked(query_lengths, lengths, "query", len(operands[0].values))
    whole = batch.Batch(*operands, table, held, held - layout.counts, score_mod, mask_mod)
    return returns.returned(ragged.attend(given, whole, layout, is_contradicted, with_residual), with_residual)
