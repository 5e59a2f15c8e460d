"""The public call."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_hopper.ops import checks, dispatch
from jax_hopper.ops.cross_entropy import passes, total
from jax_hopper.ops.cross_entropy.chunks import FEATURES, TOKENS, VOCABULARY, Options
from jax_hopper.ops.matmul import dtypes, layers
from jax_hopper.ops.matmul.contraction import Contraction
from jax_hopper.spec import interception
from jax_hopper.spec.precision import wide_type

_REDUCTIONS = ("none", "sum", "mean")


def linear_cross_entropy(
    x: ArrayLike,
    w: ArrayLike,
    labels: ArrayLike,
    *,
    transpose_w: bool = False,
    softcap: float | None = None,
    z_loss: ArrayLike = 0.0,
    weights: ArrayLike | None = None,
    reduction: str = "none",
    return_residual: bool = False,
    return_entropy: bool = False,
    implementation: str | None = None,
) -> Any:
    """The softmax cross-entropy of the logits `x @ w`, in float32, made for a chunk of the tokens at a time.

    Args:
        x: `[..., D]`.
        w: `[D, V]`. Dtypes are promoted as in `x @ w`.
        labels: `[...]` integers. A negative one is ignored and gives 0. One of `V` or more gives NaN.
        transpose_w: `w` is `[V, D]`, as a tied embedding is.
        softcap: The logits become `softcap * tanh(logits / softcap)`.
        z_loss: A scalar. Each token's loss gains `z_loss * logsumexp(logits) ** 2`.
        weights: They broadcast to `[...]`, and multiply each token's loss.
        reduction: `"none"`, `"sum"`, or `"mean"`, which divides by the summed weight of the tokens that are not
            ignored, and is 0 if that is.
        return_residual: Also return each token's log-sum-exp.
        return_entropy: Also return each token's entropy, last.
        implementation: As in `matmul`.

    Raises:
        ValueError, TypeError: For a bad argument, or one that the named `implementation` does not take.
        ToolchainError: If the named `implementation` cannot be built for, or run on, this machine.
    """
    interception.refuse_rule("linear_cross_entropy", "cannot reach its product. Compute the logits with a layer")
    request, transposed = (
        dispatch.request("linear_cross_entropy", implementation),
        checks.flag("transpose_w", transpose_w),
    )
    wanted = {
        "residual": checks.flag("return_residual", return_residual),
        "entropy": checks.flag("return_entropy", return_entropy),
    }
    x, w = layers.operand("x", x), layers.operand("w", w)
    size, dtype = _vocabulary_size(x.shape, w.shape, transposed), dtypes.as_in_numpy({"x": x, "w": w})
    labels = checks.shaped("labels", checks.positions("labels", labels), x.shape[:-1], "x.shape[:-1]")
    weights = 1.0 if weights is None else weights
    weights = checks.reals(
        "weights", jnp.asarray(weights, float) if getattr(weights, "dtype", None) == jnp.bool_ else weights
    )
    weights = checks.broadcastable("weights", weights, labels.shape, "the shape of labels")
    z_loss = checks.single("z_loss", checks.reals("z_loss", z_loss))
    if softcap is not None and (softcap := checks.number("softcap", softcap)) <= 0:
        raise ValueError(f"softcap must be positive or None, got {softcap}.")
    if not isinstance(reduction, str) or reduction not in _REDUCTIONS:
        raise ValueError(f"reduction must be one of {list(_REDUCTIONS)}, got {reduction!r}.")

    w_axes = (VOCABULARY, FEATURES) if transposed else (FEATURES, VOCABULARY)
    logits = Contraction((TOKENS, FEATURES), w_axes, (TOKENS, VOCABULARY), layers.default_precision(dtype), request)
    options, is_loss_alone = Options(logits, softcap, wanted["entropy"]), not any(wanted.values())
    factors = _weights(labels, weights.astype(wide_type(dtype)), size, reduction), z_loss.astype(wide_type(dtype))

    def run(x: jax.Array, w: jax.Array, labels: jax.Array, *factors: jax.Array) -> list[jax.Array]:
        if is_loss_alone:
            # Padding may hold NaN, which a cotangent of zero would not keep out of the gradient of `w`.
            x = jnp.where(labels[..., None] < 0, 0, x)
        inputs = passes.inputs_of(options, x.astype(dtype), w.astype(dtype), labels)
        if is_loss_alone and reduction != "none":
            return [total.total(options, inputs, *factors)]
        rows = passes.reduce_rows(options, inputs)
        losses, extras = total.losses(rows, labels, *factors), {**rows, "residual": rows["row_max"] + rows["log_sum"]}
        return [losses if reduction == "none" else losses.sum(), *(extras[name] for name in wanted if wanted[name])]

    results = layers.checkpointed(run, x, w, labels, *factors)
    return results[0] if is_loss_alone else tuple(results)


def _vocabulary_size(x: tuple[int, ...], w: tuple[int, ...], transposed: bool) -> int:
    if not x:
        raise ValueError("x must be [..., D], got a scalar.")
    if len(w) != 2 or w[transposed] != x[-1]:
        raise ValueError(
            f"w must be {'[V, D]' if transposed else '[D, V]'} with D = {x[-1]}, as x is {x} "
            f"and transpose_w is {transposed}, got {w}."
        )
    if not w[not transposed]:
        raise ValueError(f"w must have a vocabulary of at least one word, got {w}.")
    return w[not transposed]


# Jitted, so that `jax_debug_nans` sees no NaN unless a label calls for one.
@functools.partial(jax.jit, static_argnames=("size", "reduction"))
def _weights(labels: jax.Array, weights: jax.Array, size: int, reduction: str) -> jax.Array:
    weights = jnp.where(labels >= 0, weights, 0)
    if reduction == "mean":
        summed = weights.sum()
        weights *= jnp.where(summed == 0, 0, 1 / jnp.where(summed == 0, 1, summed))
    # A factor, so that a label past the vocabulary spoils the gradients too.
    return weights * jnp.where(labels < size, 1.0, jnp.nan)
