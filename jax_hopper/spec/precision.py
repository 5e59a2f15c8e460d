"""The `precision` argument and the type of sums, which products and attention share."""

from typing import Any

import jax
import numpy as np
from jax.lax import DotAlgorithm, DotAlgorithmPreset, Precision

_FOR_FLOAT8 = (DotAlgorithmPreset.ANY_F8_ANY_F8_F32, DotAlgorithmPreset.ANY_F8_ANY_F8_F32_FAST_ACCUM)
# The algorithms that narrow operands satisfy when nothing is asked.
_USUAL = {
    "bfloat16": (DotAlgorithmPreset.BF16_BF16_F32,),
    "float16": (DotAlgorithmPreset.F16_F16_F32,),
    "float8_e4m3fn": _FOR_FLOAT8,
    "float8_e5m2": _FOR_FLOAT8,
}

# Those that would only widen such operands. As a default they are set for a program's float32 products.
_WIDER = (DotAlgorithmPreset.TF32_TF32_F32, DotAlgorithmPreset.TF32_TF32_F32_X3, DotAlgorithmPreset.F32_F32_F32)

type Settled = Precision | DotAlgorithm | DotAlgorithmPreset


def settled(given: Any, dtype: np.dtype) -> Settled:
    """A level or a dot algorithm for operands of `dtype`, and `Precision.DEFAULT` for whatever would change nothing.

    Settled while tracing, since `jax.default_matmul_precision` may have ended by the time that the call is lowered.
    """
    chosen = (jax.config.jax_default_matmul_precision or "default") if given is None else given
    if isinstance(chosen, str) and chosen in DotAlgorithmPreset.__members__:
        chosen = DotAlgorithmPreset[chosen]
    if isinstance(chosen, DotAlgorithm | DotAlgorithmPreset):
        idle = (*_USUAL[dtype.name], *(_WIDER if given is None else ())) if dtype.name in _USUAL else ()
        return Precision.DEFAULT if chosen in (DotAlgorithmPreset.DEFAULT, *idle) else chosen
    try:
        left, right = chosen if isinstance(chosen, tuple | list) else (chosen, chosen)
        level = max(Precision(left), Precision(right), key=lambda level: level.value)
    except ValueError:
        raise ValueError(f"precision must be one that jax.lax.dot_general takes, got {given!r}.") from None
    return Precision.DEFAULT if dtype.name in _USUAL else level


def is_algorithm(precision: Settled) -> bool:
    return not isinstance(precision, Precision)


def wide_type(dtype: np.dtype) -> np.dtype:
    """That of sums of floats, and of the arithmetic between products."""
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)
