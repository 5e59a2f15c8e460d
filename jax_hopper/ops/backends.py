"""Each op's back ends, fastest first. They are imported late, since they need Triton."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jax_hopper.kernels.backend import Backend
from jax_hopper.spec.attention import xla as attention_xla
from jax_hopper.spec.attention.params import BackwardSpec, ForwardSpec, TangentSpec
from jax_hopper.spec.matmul import xla as matmul_xla
from jax_hopper.spec.matmul.params import MatmulSpec
from jax_hopper.toolchain.architectures import Feature


@dataclasses.dataclass(frozen=True)
class Op[Spec]:
    name: str
    backends: Callable[[], Sequence[Backend[Spec, Any]]]
    fallback: Callable[[Spec], Mapping[str, jax.Array]]


def _attention() -> Sequence[Backend[ForwardSpec, Any]]:
    from jax_hopper.kernels.attention.decode import backend as decode
    from jax_hopper.kernels.attention.dequantizing import of_all_but_pages, of_query
    from jax_hopper.kernels.attention.materialized import backend as materialized
    from jax_hopper.kernels.attention.pack_gqa import around
    from jax_hopper.kernels.attention.portable import backend as portable
    from jax_hopper.kernels.attention.short import backend as short
    from jax_hopper.kernels.attention.sm90 import backend as sm90
    from jax_hopper.kernels.attention.sm90.float8 import backend as float8
    from jax_hopper.kernels.attention.sm90.float32 import backend as float32
    from jax_hopper.kernels.attention.sm90.latent import backend as latent

    return (
        float8.FORWARD,
        *map(of_all_but_pages, (latent.FORWARD, around(short.FORWARD))),
        of_query(decode.FORWARD),
        *map(of_all_but_pages, (around(materialized.FORWARD), sm90.FORWARD)),
        of_query(decode.FOR_FEW_TILES),
        *map(of_all_but_pages, (around(float32.FORWARD), around(portable.FORWARD))),
    )


def _attention_tangent() -> Sequence[Backend[TangentSpec, Any]]:
    from jax_hopper.kernels.attention.materialized import backend as materialized
    from jax_hopper.kernels.attention.pack_gqa import around
    from jax_hopper.kernels.attention.portable import backend as portable
    from jax_hopper.kernels.attention.short import backend as short
    from jax_hopper.kernels.attention.sm90 import backend as sm90

    in_parts = (portable.tangent_after(x.FORWARD, x.score_depth) for x in (short, materialized))
    return sm90.TANGENT, *map(around, (*in_parts, portable.TANGENT))


def _attention_backward() -> Sequence[Backend[BackwardSpec, Any]]:
    from jax_hopper.kernels.attention.materialized import backend as materialized
    from jax_hopper.kernels.attention.pack_gqa import around
    from jax_hopper.kernels.attention.portable import backend as portable
    from jax_hopper.kernels.attention.short import backend as short
    from jax_hopper.kernels.attention.sm90 import backend as sm90
    from jax_hopper.kernels.attention.sm90.float32 import backend as float32

    specialised = around(short.BACKWARD), around(materialized.BACKWARD)
    return *specialised, sm90.BACKWARD, around(float32.BACKWARD), around(portable.BACKWARD)


def _matmul() -> Sequence[Backend[MatmulSpec, Any]]:
    from jax_hopper.kernels.matmul.portable import backend as portable
    from jax_hopper.kernels.matmul.sm90 import backend as sm90
    from jax_hopper.kernels.matmul.sm90.narrow import backend as narrow

    return narrow.MATMUL, sm90.MATMUL, _XLA_ON_HOPPER, portable.MATMUL


# XLA beats the portable kernel on Hopper; no other GPU was timed. It has no "high" precision, and would run "highest".
_XLA_ON_HOPPER = Backend[MatmulSpec, None](
    "xla",
    Feature.WGMMA,
    why_not=lambda *_: None,
    config=lambda *_: None,
    run=lambda spec, *_: matmul_xla.multiply(spec),
    applies=lambda spec, gpu: gpu.has(Feature.WGMMA) and not spec.ragged and spec.precision != jax.lax.Precision.HIGH,
)

ATTENTION = Op("attention", _attention, attention_xla.run_forward)
ATTENTION_TANGENT = Op("attention_tangent", _attention_tangent, attention_xla.tangent)
ATTENTION_BACKWARD = Op("attention_backward", _attention_backward, attention_xla.backward)
MATMUL = Op("matmul", _matmul, matmul_xla.multiply)
