"""Attention and its gradients in NumPy, written from the documented meaning and sharing no code with the package."""

import numpy as np


def visible(shape, options):
    """[*batch, N, T, S] of bools."""
    *_, queries, keys = shape
    get = options.get

    def per_sequence(x):
        return np.asarray(x, np.int64)[..., None, None, None]

    def per_query(x):
        return np.broadcast_to(np.asarray(x), (*shape[:-3], queries))[..., None, :, None]

    i, j = np.arange(queries)[:, None], np.arange(keys)
    distance = j - (i + per_sequence(get("query_offset", 0)))
    window = get("local_window_size")
    left, right = window if isinstance(window, tuple) else (window, window)
    seen = np.ones(shape, bool)
    if get("is_causal"):
        seen &= distance <= 0
    if left is not None:
        seen &= distance >= -left
    if right is not None:
        seen &= distance <= right
    if get("query_seq_lengths") is not None:
        seen &= i < per_sequence(get("query_seq_lengths"))
    if get("key_value_seq_lengths") is not None:
        seen &= j < per_sequence(get("key_value_seq_lengths"))
    if (ids := get("segment_ids")) is not None:
        own, other = ids if isinstance(ids, tuple) else (ids, ids)
        seen &= (per_query(own) == other[..., None, None, :]) & (per_query(own) >= 0)
    if get("key_ranges") is not None:
        seen &= (per_query(get("key_ranges")[0]) <= j) & (j < per_query(get("key_ranges")[1]))
    if get("mask") is not None:
        seen &= np.asarray(get("mask")) != 0
    return seen


def attention(arrays, options, kept=None, dtype=np.float64):
    """The output, the residual and every gradient, by name.

    With a narrow `dtype` this is naive attention: every array that a plain implementation stores is rounded to it.
    """

    def stored(x):
        return x.astype(dtype).astype(np.float64)

    def by_head(name, live):
        x = np.where(live[..., None, None], np.asarray(arrays[name], np.float64), 0)
        return np.repeat(x, heads // x.shape[-2], -2).swapaxes(-2, -3)

    def summed_to(x, like):
        x = x.sum(tuple(range(x.ndim - np.ndim(like))))
        return x.sum(tuple(axis for axis, size in enumerate(np.shape(like)) if size == 1), keepdims=True)

    def by_key_head(x):
        x = x.swapaxes(-2, -3)
        return x.reshape(*x.shape[:-2], arrays["key"].shape[-2], -1, x.shape[-1]).sum(-2)

    *batch, queries, heads, _ = arrays["query"].shape
    seen = visible((*batch, heads, queries, arrays["key"].shape[-3]), options)
    q, output_grad = (by_head(name, seen.any((-3, -1))) for name in ("query", "output_grad"))
    k, v = (by_head(name, seen.any((-3, -2))) for name in ("key", "value"))
    scale = float(arrays.get("scale", options.get("scale", q.shape[-1] ** -0.5)))
    products = stored(q @ k.mT)
    logits, slope = stored(products * scale), 1.0
    if cap := options.get("softcap"):
        logits, slope = stored(cap * np.tanh(logits / cap)), 1 - np.tanh(logits / cap) ** 2
    if "bias" in arrays:
        logits = logits + np.asarray(arrays["bias"], np.float64)
    logits = np.where(seen, logits, -np.inf)
    sinks = np.asarray(arrays.get("sinks", np.full(heads, -np.inf)), np.float64)[:, None, None]
    top = np.maximum(logits.max(-1, keepdims=True), sinks)
    top = np.where(top == -np.inf, 0, top)
    total = np.exp(logits - top).sum(-1, keepdims=True) + np.exp(sinks - top)
    weights, sink_weights = (np.exp(x - top) / np.where(total == 0, 1, total) for x in (logits, sinks))
    gain = 1.0 if kept is None else kept / (1 - options["dropout_rate"])
    dropped = stored(weights * gain)

    weight_grads = stored(output_grad @ v.mT) * gain
    delta = (weights * weight_grads).sum(-1, keepdims=True)
    if "residual_grad" in arrays:
        delta = delta - np.asarray(arrays["residual_grad"], np.float64).mT[..., None]
    logit_grads = stored(weights * (weight_grads - delta))
    scaled_grads = stored(logit_grads * slope)
    results = {
        "output": stored(dropped @ v).swapaxes(-2, -3),
        "residual": (top + np.log(total))[..., 0].mT,
        "query": stored(stored(scaled_grads * scale) @ k).swapaxes(-2, -3),
        "key": stored(by_key_head(stored(scaled_grads * scale).mT @ q)),
        "value": stored(by_key_head(dropped.mT @ output_grad)),
    }
    if "bias" in arrays:
        results["bias"] = summed_to(logit_grads, arrays["bias"])
    if "sinks" in arrays:
        results["sinks"] = summed_to(-(sink_weights * delta).sum((-2, -1)), arrays["sinks"])
    if "scale" in arrays:
        results["scale"] = (scaled_grads * products).sum()
    return results
