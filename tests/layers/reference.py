"""The layers and their gradients in NumPy, sharing no code with the package.

With `dtype`, every step is rounded to it, as a naive program would.
"""

import numpy as np

from tests.matmul.reference import activated


def _rounding(dtype):
    return lambda x: np.asarray(x if dtype is None else np.asarray(x).astype(dtype), np.float64)


def cross_entropy(arrays, options, cotangents, dtype=None):
    """Its results by name, and each array's gradient. The softmax is exact even in the naive program."""
    rounded, wide = _rounding(dtype), {name: np.asarray(x, np.float64) for name, x in arrays.items()}
    labels, cap, z_loss = options["labels"], options.get("softcap"), wide.get("z_loss", options.get("z_loss", 0.0))
    x, w = wide["x"], wide["w"].T if options.get("transpose_w") else wide["w"]
    logits = rounded(x @ w)
    logits, slope = (cap * np.tanh(logits / cap), np.cosh(logits / cap) ** -2) if cap else (logits, 1)
    residual = np.logaddexp.reduce(logits, -1)
    log_p, is_label, counts = logits - residual[..., None], labels[..., None] == np.arange(w.shape[1]), labels >= 0
    p, weights = np.exp(log_p), wide.get("weights", 1.0) * counts
    entropy, losses = -(p * log_p).sum(-1), z_loss * residual**2 - (log_p * is_label).sum(-1)

    reduction = options.get("reduction", "none")
    divisor = weights.sum() if reduction == "mean" else 1
    loss = losses * weights if reduction == "none" else (losses * weights).sum() / divisor
    factor = cotangents["loss"] / divisor
    of_residual = factor * weights * (1 + 2 * z_loss * residual) + cotangents.get("residual", 0)
    grad = p * of_residual[..., None] - is_label * (factor * weights)[..., None]
    if "entropy" in cotangents:
        grad -= cotangents["entropy"][..., None] * p * (log_p + entropy[..., None])
    grad = rounded(grad * slope)
    w_grad = rounded(x.reshape(-1, len(w)).T @ grad.reshape(-1, w.shape[1]))
    return {
        "loss": loss,
        "residual": residual,
        "entropy": entropy,
        "x": rounded(grad @ w.T),
        "w": w_grad.T if options.get("transpose_w") else w_grad,
        "weights": factor * counts * (losses - (loss if reduction == "mean" else 0)),
        "z_loss": (factor * weights * residual**2).sum(),
    }


def moe(arrays, options, cotangents, dtype=None):
    """The weights are [E, D, F] and [E, F, D], and the biases are `b_gate`, `b_up` and `b_down`."""
    rounded, wide = _rounding(dtype), {name: np.asarray(x, np.float64) for name, x in arrays.items()}
    found = {name: np.zeros(x.shape) for name, x in (wide | {"output": wide["x"]}).items()}
    name, cotangent = options.get("activation", "silu"), np.asarray(cotangents["output"], np.float64)

    def linear(which, expert, rows):
        bias = wide[f"b_{which}"][expert] if f"b_{which}" in wide else 0
        return rounded(rounded(rows @ wide[f"w_{which}"][expert]) + bias)

    def pull_back(which, expert, rows, grad):
        found[f"w_{which}"][expert] = rows.T @ grad
        if f"b_{which}" in wide:
            found[f"b_{which}"][expert] = grad.sum(0)
        return rounded(grad @ wide[f"w_{which}"][expert].T)

    for expert in range(len(wide["w_down"])):
        slots = np.nonzero(options["experts"] == expert)
        x, weights, grad = wide["x"][slots[:-1]], wide["weights"][slots][:, None], cotangent[slots[:-1]]
        first = [which for which in ("gate", "up") if f"w_{which}" in wide]
        hidden, slopes = activated(name, [linear(which, expert, x) for which in first], rounded)
        output = linear("down", expert, hidden)
        np.add.at(found["output"], slots[:-1], rounded(weights * output))
        found["weights"][slots] = (grad * output).sum(-1)
        grad = pull_back("down", expert, hidden, rounded(grad * weights))
        shares = (pull_back(which, expert, x, rounded(grad * own)) for which, own in zip(first, slopes, strict=True))
        np.add.at(found["x"], slots[:-1], rounded(sum(shares)))
    return {name: rounded(x) for name, x in found.items()}
