"""Attention on operands of 8 bits, held to its accuracy rules against their true values."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jax_hopper
from tests.attention import judge, reference
from tests.attention.cases import F16, F32, coin, documents, dropout, ints, normal
from tests.decode.calls import Inference, contiguous, latent, paged, ragged
from tests.quantization.cases import BF16, E4M3, E5M2, I8

TENSOR, HEAD, TOKEN = "tensor", "head", "token"
RICH = {"local_window_size": (150, 0), "softcap": 6.0, "sinks": normal(4, dtype=F32)}


def narrowed(x, dtype, kind, has_outliers=False, scale_type=F32):
    """A `Quantized` and its true values. A row's rounding follows from the row alone, wherever it lies.

    Half of the tokens' scales are negative, and a row of NaN has a scale of NaN.
    """
    x, most = np.asarray(x, np.float64), float((jnp.iinfo if dtype == I8 else jnp.finfo)(dtype).max)
    if kind == TOKEN:
        x = x * np.where(has_outliers & (x[..., 1:2] > 2), 30, 1)
        scales = np.abs(x).max(-1, keepdims=True) / most * np.where(x[..., :1] < 0, -1, 1)
    else:
        scales = np.linspace(4, 9, x.shape[-2]).reshape(*[1] * (x.ndim - 2), -1, 1) if kind == HEAD else np.array(5)
        scales = scales / most
    scales = scales.astype(scale_type)
    values = np.clip(x / scales.astype(np.float64), -most, most)
    values = (np.round(np.nan_to_num(values, nan=99)) if dtype == I8 else values).astype(dtype)
    return jax_hopper.Quantized(values, scales), values.astype(np.float64) * scales.astype(np.float64)


def _with(case, dtype, scale_type=F32, **kinds):
    arrays, true = dict(case.arrays), dict(case.call.arrays)
    for name, kind in kinds.items():
        own, format = name if name in arrays else f"{name}_pages", (dtype, kind, name == "value", scale_type)
        if arrays[own] is None:
            true["value"] = true["key"][..., : true["value"].shape[-1]]
        else:
            arrays[own], true[name] = narrowed(arrays[own], *format)[0], narrowed(true[name], *format)[1]
    return dataclasses.replace(case, call=judge.Call(true, case.call.options), arrays=arrays)


def cache(case, dtype=I8, key=TOKEN, value=TOKEN, scale_type=F32):
    return _with(case, dtype, scale_type, key=key, value=value)


class Float8(Inference):
    def check(self, implementation):
        output, residual = jax.device_get(self.function(implementation)(self.arrays))
        (arrays, options), kept = (self.call.arrays, self.call.options), judge.dropout_pattern(self.call)
        with np.errstate(all="ignore"):
            want, sizes = (
                reference.attention(arrays | {"value": x}, options, kept)
                for x in (arrays["value"], abs(arrays["value"]))
            )
        assert_float8_rule(output, want["output"], sizes["output"], np.nanmax(abs(arrays["value"])))
        np.testing.assert_allclose(residual, want["residual"], rtol=2e-3, atol=0.06)


def assert_float8_rule(output, want, sizes, largest):
    """`sizes` are the weighted means of the values' magnitudes."""
    assert output.dtype == BF16
    errors = abs(output.astype(np.float64) - want)
    assert (errors <= 0.1 * sizes + 1e-3 * largest * (sizes > 0)).all(), np.max(errors / (sizes + 1e-30))
    assert np.linalg.norm(errors) <= 0.04 * np.linalg.norm(want)


def float8(case, query=TOKEN, key=HEAD, value=HEAD):
    return Float8(**vars(_with(case, E4M3, query=query, key=key, value=value)))


def dense(*arguments, **options):
    return contiguous(judge.random_call(*arguments, **options))


def _padded(**options):
    case = dense((3,), 140, 400, 4, 2, 128, key_value_seq_lengths=ints(400, 0, 133), **options)
    for name in ("key", "value"):
        case.arrays[name][1], case.arrays[name][2, 133:] = np.nan, np.nan
    return case


def _with_many_vectors():
    """They leave the widest heads room for only one stage of transposed values."""
    rng, places = np.random.default_rng(0), np.arange(400)
    vectors, table = (0.3 * rng.standard_normal(shape, F32) for shape in ((8, 400), (2, 100)))

    def term(vectors, table, h, q, k):
        return (
            sum(x[q] * y[k] for x, y in zip(vectors[:4], vectors[4:], strict=True)) + table[h, (q - k + 50).clip(0, 99)]
        )

    bias = term(vectors, table, np.arange(2)[:, None, None], places[:, None], places)
    case = dense((1,), 400, D=256, bias=bias + vectors[0], segment_ids=documents(130, 270)[None], **dropout())
    case.arrays["bias"] = vectors[0]
    arrays = [jnp.asarray(x) for x in vectors], jnp.asarray(table)
    case.options = case.options | {"score_mod": lambda score, b, h, q, k: score + term(*arrays, h, q, k)}
    return case


def _with_functions():
    slopes, distances = np.array([0.02, 0.2], F32), np.arange(300)[:, None] - np.arange(300)
    case = dense(
        (1,), 300, D=128, bias=-slopes[:, None, None] * distances, mask=(distances >= 0) & (distances % 7 != 3)
    )
    del case.arrays["bias"]
    case.options = {
        "score_mod": lambda score, b, h, q, k: score - jnp.asarray(slopes)[h] * (q - k),
        "mask_mod": lambda b, h, q, k: (q >= k) & ((q - k) % 7 != 3),
    }
    return case


_RESTRICTED = {"mask": coin(2, 1, 300, 300), "segment_ids": np.stack([documents(130, 1, 150, -19)] * 2)}

CACHES = {
    "decoding": lambda: cache(paged(16, (700, 0, 1, 333), D=128)),
    "decoding, float8": lambda: cache(paged(64, (700, 90), T=3, **RICH), E4M3, scale_type=BF16),
    "decoding, float16": lambda: cache(paged(20, (300, 90), D=72, Dv=40, dtype=F16), key=HEAD),
    "decoding, float32": lambda: cache(paged(16, (300, 90), dtype=F32), E5M2, value=TENSOR),
    "decoding, by head": lambda: cache(paged(16, (300, 90)), key=HEAD, value=TENSOR),
    "latent": lambda: cache(latent(16, (200, 70), N=4, D=96, Dv=64)),
    "prefill": lambda: cache(paged(16, (400, 0, 140), T=140, D=128)),
    "prefill, float8": lambda: cache(paged(48, (400, 200), T=70, N=4, K=4, **RICH), E4M3),
    "prefill, by head": lambda: cache(paged(16, (200, 90), T=70, D=80, Dv=32, dtype=F16), key=HEAD, value=TENSOR),
    "prefill in splits": lambda: cache(paged(64, (5000,), T=20, N=2, K=1, D=256), value=HEAD),
    "ragged": lambda: cache(ragged(16, (300, 0, 150, 40), (1, 0, 131, 2), N=8, D=128)),
    "dense decoding": lambda: cache(dense((2,), 2, 700, 4, 2, mask=coin(2, 1, 2, 700))),
    "dense": lambda: cache(_padded(is_causal=True), E4M3, key=HEAD),
}
FLOAT8 = {
    **{f"size {D}": lambda D=D: float8(dense((2,), 300, N=4, K=2, D=D, is_causal=True)) for D in (64, 128, 256)},
    "sizes 80 and 16": lambda: float8(dense((2,), 130, 1, D=80, Dv=16), TENSOR, TENSOR, TENSOR),
    "sizes 192 and 144": lambda: float8(dense((1,), 63, 385, D=192, Dv=144), HEAD),
    "many tiles for each CTA": lambda: float8(dense((3,), 500, N=32, K=8, D=128, is_causal=True)),
    "long rows": lambda: float8(dense((2,), 1100, N=8, D=256, is_causal=True), HEAD),
    "long rows with a hole": lambda: float8(
        dense((2,), 1100, N=8, D=128, mask=abs(np.arange(1100) - 600) > 20), TENSOR
    ),
    "by token": lambda: float8(_padded(), TOKEN, TOKEN, TOKEN),
    "by token, size 256": lambda: float8(dense((1,), 300, D=256, is_causal=True), TOKEN, TOKEN, TOKEN),
    "padding": lambda: float8(_padded(query_seq_lengths=ints(140, 9, 70)), key=TOKEN),
    "masks": lambda: float8(dense((2,), 300, **_RESTRICTED)),
    "window, softcap and sinks": lambda: float8(dense((1,), 400, N=4, K=1, D=128, **RICH)),
    "bias": lambda: float8(dense((2,), 140, 270, D=128, bias=3 * normal(1, 2, 140, 270))),
    "bias by key and dropout": lambda: float8(dense((2,), 140, 270, bias=normal(2, 1, 1, 270), **dropout())),
    "functions": lambda: float8(_with_functions()),
    "many vectors": lambda: float8(_with_many_vectors(), TOKEN, TOKEN, TOKEN),
    "sharp": lambda: float8(dense((1,), 200, 700, D=128, scale=np.array(-0.5, F32))),
    "packed and split": lambda: float8(dense((1,), 20, 5000, 6, 2, 128, sinks=normal(6, dtype=F32)), key=TOKEN),
    "pages": lambda: float8(paged(16, (400, 0, 140), T=140, D=128)),
    "pages by token": lambda: float8(paged(48, (400, 200), T=70, **RICH), HEAD, TOKEN, TOKEN),
    "ragged": lambda: float8(ragged(16, (300, 0, 150, 40), (1, 0, 131, 2), N=8, D=128)),
}
