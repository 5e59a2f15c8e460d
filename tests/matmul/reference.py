"""The products and their gradients in NumPy, sharing no code with the package."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Bilinear(NamedTuple):
    product: Callable  # Of the left and the right operand.
    left_grad: Callable  # Each of a cotangent and both operands.
    right_grad: Callable


def _summed_to(grad, like):
    grad = grad.sum(tuple(range(grad.ndim - np.ndim(like))))
    return grad.sum(tuple(axis for axis, size in enumerate(np.shape(like)) if size == 1), keepdims=True)


def _stacked(transposed):
    def matrices(cotangent, a, b):
        if b.ndim == 1:
            cotangent, b = cotangent[..., None], b[:, None]
        if a.ndim == 1:
            cotangent, a = cotangent[..., None, :], a[None]
        return cotangent, a, b.mT if transposed else b

    def left_grad(cotangent, a, b):
        cotangent, left, right = matrices(cotangent, a, b)
        return _summed_to(cotangent @ right.mT, left).reshape(a.shape)

    def right_grad(cotangent, a, b):
        cotangent, left, right = matrices(cotangent, a, b)
        grad = _summed_to(left.mT @ cotangent, right)
        return (grad.mT if transposed else grad).reshape(b.shape)

    return Bilinear(lambda a, b: a @ (b.mT if transposed else b), left_grad, right_grad)


def _ragged(sizes, transposed):
    stops = np.cumsum(np.maximum(np.asarray(sizes, np.int64), 0))
    groups = [slice(start, stop) for start, stop in zip([0, *stops], stops, strict=False)]

    def by_rows(rows, matrices):
        result = np.zeros((len(rows), matrices.shape[2]))
        for group, matrix in zip(groups, matrices, strict=True):
            result[group] = rows[group] @ matrix
        return result

    def turned(matrices):
        return matrices.mT if transposed else matrices

    return Bilinear(
        lambda lhs, rhs: by_rows(lhs, turned(rhs)),
        lambda cotangent, _, rhs: by_rows(cotangent, turned(rhs).mT),
        lambda cotangent, lhs, _: turned(np.stack([lhs[group].T @ cotangent[group] for group in groups])),
    )


def _general(dimension_numbers, left_rank, right_rank):
    (left_depth, right_depth), (left_batch, right_batch) = dimension_numbers
    partner = dict(zip((*right_depth, *right_batch), (*left_depth, *left_batch), strict=True))
    left, right = list(range(left_rank)), [partner.get(axis, left_rank + axis) for axis in range(right_rank)]
    result = [*left_batch, *(axis for axis in left + right if axis not in partner.values())]
    return Bilinear(
        lambda a, b: np.einsum(a, left, b, right, result, optimize=True),
        lambda cotangent, _, b: np.einsum(cotangent, result, b, right, left, optimize=True),
        lambda cotangent, a, _: np.einsum(a, left, cotangent, result, right, optimize=True),
    )


class Function(NamedTuple):
    """An activation that is passed as a function."""

    in_jax: Callable
    in_numpy: Callable  # Of all the sums.

    def __call__(self, *scalars):
        return self.in_jax(*scalars)


def activated(given, sums, rounded):
    """The value, and its slope by each of the sums."""
    if isinstance(given, Function):
        moved = (
            [given.in_numpy(*sums[:at], x + step, *sums[at + 1 :]) for step in (1e-6, -1e-6)]
            for at, x in enumerate(sums)
        )
        return rounded(given.in_numpy(*sums)), [rounded((above - below) / 2e-6) for above, below in moved]
    value, slope = map(rounded, _named(given, sums[0]))
    return (value, [slope]) if len(sums) == 1 else (rounded(value * sums[1]), [rounded(slope * sums[1]), value])


def _named(name, x):
    """Its value and its slope. Each is `x` times a gate."""
    if name is None:
        return x, np.ones_like(x)
    if name == "relu":
        return np.maximum(x, 0), 1.0 * (x > 0)
    if name == "gelu_exact":
        gate, gate_slope = np.vectorize(math.erfc, [float])(-x / 2**0.5) / 2, np.exp(-x * x / 2) / (2 * math.pi) ** 0.5
    else:
        linear, cubic = (1, 0) if name == "silu" else np.array([1, 0.044715]) * (8 / math.pi) ** 0.5
        gate = 1 / (1 + np.exp(-x * (linear + cubic * x * x)))
        gate_slope = gate * (1 - gate) * (linear + 3 * cubic * x * x)
    return x * gate, gate + x * gate_slope


def results(function, arrays, options, cotangent, dtype=None):
    """The output and each array's gradient. With `dtype`, every step is rounded to it, as a naive program would."""

    def rounded(x):
        return x if dtype is None else x.astype(dtype).astype(np.float64)

    wide = {name: np.asarray(x, np.float64) for name, x in arrays.items()}
    left_name, right_name = list(arrays)[:2]
    left, right, cotangent = wide[left_name], wide[right_name], rounded(np.asarray(cotangent, np.float64))
    if function == "ragged_dot":
        form = _ragged(options["group_sizes"], options.get("transpose_rhs"))
    elif function == "dot_general":
        form = _general(options["dimension_numbers"], left.ndim, right.ndim)
    else:
        form = _stacked(options.get("transpose_b") or options.get("transpose_w"))
    a_scale, b_scale, bias = wide.get("a_scale", 1.0), wide.get("b_scale", 1.0), wide.get("bias", 0.0)

    sums = rounded(form.product(left, right))
    argument = rounded(rounded(rounded(a_scale * sums) * b_scale) + bias)
    up_sums = [rounded(form.product(left, wide["w_up"]))] if "w_up" in wide else []
    output, slopes = activated(options.get("activation", "silu" if up_sums else None), [argument, *up_sums], rounded)
    argument_grad = rounded(cotangent * slopes[0])
    sums_grad = rounded(rounded(argument_grad * b_scale) * a_scale)
    found = {
        "output": output,
        left_name: rounded(form.left_grad(sums_grad, left, right)),
        right_name: form.right_grad(sums_grad, left, right),
        "bias": _summed_to(argument_grad, bias),
        "a_scale": _summed_to(rounded(argument_grad * b_scale * sums), a_scale),
        "b_scale": _summed_to(rounded(argument_grad * a_scale * sums), b_scale),
    }
    if "w_up" in wide:
        up_grad = rounded(cotangent * slopes[1])
        found[left_name] += rounded(form.left_grad(up_grad, left, wide["w_up"]))
        found["w_up"] = form.right_grad(up_grad, left, wide["w_up"])
    return {name: rounded(np.asarray(found[name])) for name in ("output", *arrays)}
