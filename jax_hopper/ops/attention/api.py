"""The public call."""

import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_hopper.ops import checks, dispatch
from jax_hopper.ops.attention import arguments, fused, returns
from jax_hopper.ops.quantization.quantized import Quantized
from jax_hopper.spec.attention import params, xla

_HOOKS_NEED_XLA = "no kernel can call qk_attn_weights_einsum or attn_weights_value_einsum."


def attention(
    query: ArrayLike | Quantized,
    key: ArrayLike | Quantized,
    value: ArrayLike | Quantized,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    local_window_size: ArrayLike | tuple[ArrayLike | None, ArrayLike | None] | None = None,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    return_residual: bool = False,
    implementation: str | None = None,
    query_offset: ArrayLike | None = None,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    key_ranges: tuple[ArrayLike, ArrayLike] | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    score_mod: Callable[..., ArrayLike] | None = None,
    mask_mod: Callable[..., ArrayLike] | None = None,
    return_max_logits: bool = False,
    reproducible: bool = False,
    dropout_rng: jax.Array | None = None,
    dropout_rate: float = 0.0,
    broadcast_dropout: bool = True,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: jax.lax.PrecisionLike = None,
    module: Any = None,
    force_fp32_for_softmax: bool = False,
    qk_attn_weights_einsum: Callable[..., jax.Array] | None = None,
    attn_weights_value_einsum: Callable[..., jax.Array] | None = None,
) -> Any:
    """Scaled dot-product attention. It stands in for `jax.nn.dot_product_attention` and for Flax's `attention_fn`.

    A score is `softcap * tanh(scale * q·k / softcap) + bias`. Masks follow, all of which must allow a pair, and then
    a float32 softmax. A query that sees no key gives zeros, zero gradients and a residual of `-inf`.

    Args:
        query: `[*batch, T, N, D]`, with any number of batch axes. It, the key and the value may each be float8, or
            `Quantized` to 8 bits. If all are `float8_e4m3fn`, float8 tensor cores are used and the output is bfloat16.
        key: `[*batch, S, K, D]`. Query head `n` reads key head `n // (N // K)`.
        value: `[*batch, S, K, Dv]`.
        bias: Real numbers that broadcast to `[*batch, N, T, S]`.
        mask: Bools or numbers that broadcast to `[*batch, N, T, S]`. Non-zero means "attend". A negative or NaN
            entry raises, or gives NaN if the mask is traced. An additive mask is a `bias`.
        scale: `D ** -0.5` by default. It may be traced, and then has a gradient.
        is_causal: Query `i` sees keys `j <= i + query_offset`.
        local_window_size: `w` or `(left, right)`: `-left <= j - (i + query_offset) <= right`. None is no bound.
            The sizes may be traced.
        query_seq_lengths: `[*batch]` integers. What lies past a length, NaN included, reaches no result.
        key_value_seq_lengths: Likewise, for keys and values.
        return_residual: Also return the natural log-sum-exp, `[*batch, T, N]`, float32 and differentiable.
        implementation: None for a kernel wherever one can run, else XLA. `"triton"` for the best kernel or an error.
            `"hopper"` or `"portable"` for that kernel or an error, but a few queries take the decode kernel. `"xla"`
            for plain JAX.
        query_offset: The first query's position among the keys: an integer, or `[*batch]` integers. None is 0, but
            raises for one query over several keys with `is_causal`, a window or a function that reads `query`.
        segment_ids: `[*batch, T]` integers, or a pair for queries and keys. Equal ids attend; negative is padding.
        key_ranges: `(start, stop)`, each broadcast to `[*batch, T]`. Query `i` sees `start <= j < stop`.
        softcap: A positive bound on the scores before the bias.
        sinks: `[N]` logits that join the softmax's denominator only.
        score_mod: `(score, batch, head, query, key) -> score`, in `jax.numpy` on scalars. It follows the bias. `query`
            is `i + query_offset`. It may index arrays that it closes over, and floats among them have gradients.
        mask_mod: `(batch, head, query, key) -> bool`, likewise. True means "attend".
        return_max_logits: Also return each head's largest visible score, `[*batch, N]`, float32 and with no gradient.
        reproducible: Gradients are the same bit for bit from run to run. Outputs always are.
        dropout_rng: The PRNG key for dropout.
        dropout_rate: The share of weights to drop.
        broadcast_dropout: Share one `[T, S]` pattern among the batch and the heads.
        deterministic: Turns dropout off.
        dtype: Query, key and value are cast to it, or else promoted to one dtype. The output has that dtype.
        precision: As in `jax.lax.dot_general`. A level matters only to float32 inputs.
        module: A Flax module in which to sow the attention weights, which XLA computes.
        force_fp32_for_softmax: Sow the weights in float32. The softmax itself is never narrower.
        qk_attn_weights_einsum: Flax's hook for the first product. It sends the call through XLA.
        attn_weights_value_einsum: Likewise, for the second.

    Returns:
        The output, `[*batch, T, N, Dv]`, or a tuple of it and then the residual and the largest scores, if asked for.

    Raises:
        ValueError, TypeError: For a bad argument, or one that the named `implementation` does not take.
        ToolchainError: If the named `implementation` cannot be built for, or run on, this machine.
    """
    options, inputs = arguments.checked("attention", SimpleNamespace(**locals()))
    inputs = arguments.with_int32_ids(inputs)
    with_residual = checks.flag("return_residual", return_residual)
    einsums = xla.Einsums(qk_attn_weights_einsum, attn_weights_value_einsum)
    reason = options.refusal if einsums == xla.Einsums() else _HOOKS_NEED_XLA
    if module is not None or einsums != xla.Einsums():
        inputs = inputs.dequantized()
    if module is not None:
        sown_type = jnp.float32 if checks.flag("force_fp32_for_softmax", force_fp32_for_softmax) else inputs.query.dtype
        _sow(module, xla.softmax(options, params.with_mask_checked(inputs), einsums)[0].astype(sown_type))
    if plain := dispatch.for_plain_jax(options.request, inputs, reason):
        return returns.returned(xla.forward(options, plain, einsums).given(), with_residual)
    inputs = arguments.with_narrow_cache(options, inputs, key, value)
    return returns.returned(fused.attend(options, with_residual, inputs), with_residual)


def _sow(module: Any, weights: jax.Array) -> None:
    # Whoever holds an nnx module has imported nnx, so Flax need not be a dependency.
    nnx = sys.modules.get("flax.nnx")
    is_nnx = nnx is not None and isinstance(module, nnx.Module)
    if not hasattr(module, "sow"):
        raise TypeError(f"module must be a Flax module, got {type(module).__name__}.")
    module.sow(nnx.Intermediate if nnx and is_nnx else "intermediates", "attention_weights", weights)
