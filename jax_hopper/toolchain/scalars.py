"""The type and the bits with which a number reaches a kernel.

jax-triton ignores a parameter's declared type, makes integers from 2**31 unsigned, and turns 1.0 into the constant 1.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax_triton import triton_lib

type Number = int | float

_DTYPES: dict[str, np.dtype[Any]] = {
    "u1": np.dtype(bool),
    **{f"i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"u{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"fp{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "bf16": np.dtype(jnp.bfloat16),
}


@dataclasses.dataclass(frozen=True)
class Scalar:
    kind: str  # Triton's name for the type.
    bits: bytes


def typed(number: Number, parameter: Any) -> Scalar:
    """`parameter` is Triton's record of the one that the number is passed to."""
    kind = parameter.annotation_type or _inferred(number)
    if kind not in _DTYPES:
        raise TypeError(f"{parameter.name} is declared as {kind}, which a number cannot be passed as, got {number}.")
    if _DTYPES[kind].kind in "biu" and not _fits(number, kind):
        raise ValueError(f"{parameter.name} has the type {kind}, which cannot hold {number}.")
    return Scalar(kind, np.array(number, _DTYPES[kind]).tobytes())


def is_constant(number: Number, parameter: Any) -> bool:
    """Whether Triton's own launcher would compile it into the kernel."""
    return type(number) is int and number == 1 and not (parameter.annotation_type or parameter.do_not_specialize)


def _inferred(number: Number) -> str:
    if isinstance(number, float):
        return str(triton_lib.get_type_id(number))
    return next((kind for kind in ("i32", "i64") if _fits(number, kind)), "u64")


def _fits(number: Number, kind: str) -> bool:
    least, most = (0, 1) if kind == "u1" else (np.iinfo(_DTYPES[kind]).min, np.iinfo(_DTYPES[kind]).max)
    return isinstance(number, int) and least <= number <= most
